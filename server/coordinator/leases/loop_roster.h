#pragma once

#include <map>
#include <optional>
#include <string>

#include "common/job/hyperparameters.h"

namespace shardstep {

/// A worker's loop, as its Request has it.
struct WorkerLoop {
  uint64_t until = 0;
  uint64_t until_epoch = 0;
  std::string batching;
  uint32_t validation_batches = 0;
  bool has_after_step = false;

  bool is_running(const Progress& job) const {
    return job.steps < until && (until_epoch == 0 || job.epochs < until_epoch);
  }
  /// Whether the job's last step was this loop's last.
  bool has_just_ended(const Progress& job) const {
    return job.steps == until || (job.steps < until && job.epochs == until_epoch && job.ends_epoch);
  }
};

/// Holds the workers of an elastic run to one way of cutting the data into batches.
class LoopRoster {
 public:
  /// Enters the worker's loop, unless the job's workers have another batching. That is returned.
  std::optional<std::string> admit(uint32_t worker, const WorkerLoop& loop, const Progress& job);
  void forget(uint32_t worker, bool is_lost);

 private:
  /// By seat: the loop that each worker was last admitted with.
  std::map<uint32_t, WorkerLoop> loops_;
  /// That of the last worker that was lost, which its replacement must match.
  std::optional<WorkerLoop> lost_loop_;
};

}  // namespace shardstep
