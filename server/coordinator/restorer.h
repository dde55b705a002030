#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "common/hyperparameters.h"
#include "server/coordinator/crew.h"
#include "storage/job_folder.h"

namespace shardstep {

/// What a run inherits from the earlier runs of its job.
struct Heritage {
  Origin origin = Origin::New;
  Progress progress;
  uint64_t job_id = 0;
  uint64_t runs = 0;
  /// The complete checkpoints that are not known to be damaged, newest first.
  std::vector<CheckpointName> checkpoints;
  /// The highest in any server's folder.
  uint64_t last_serial = 0;
};

/// Finds out what the servers hold of a job, and has them load its newest checkpoint that is whole.
/// It fails the job rather than start it afresh over files that it cannot use.
class Restorer {
 public:
  explicit Restorer(Crew& crew) : crew_(crew) {}

  void start();
  /// Returns false if the message is not for it.
  bool on_message(uint32_t shard, Message& message);

  /// Null until it is done.
  const Heritage* result() const { return stage_ == Stage::kDone ? &heritage_ : nullptr; }
  std::string waiting_for() const;

 private:
  enum class Stage { kUnstarted, kSurveying, kLoading, kSealing, kDone };

  void choose();
  /// Why the folders cannot be this job's, on these servers and in this order.
  std::optional<std::string> objection_to_folders() const;
  void load_newest();
  void on_all_loaded();

  Crew& crew_;
  Stage stage_ = Stage::kUnstarted;
  std::map<uint32_t, msg::Surveyed> surveys_;
  std::map<uint32_t, msg::Loaded> answers_;
  Heritage heritage_;
};

}  // namespace shardstep
