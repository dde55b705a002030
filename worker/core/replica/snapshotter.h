#pragma once

#include <optional>
#include <string>
#include <vector>

#include "worker/core/replica/job_collectives.h"

namespace shardstep {

/// Brings the weights and optimizer state of a job that steps on its workers to the servers, which
/// save them in the background, and back again. `what` is as for JobCollectives.
class Snapshotter {
 public:
  /// Both must outlive it.
  Snapshotter(WorkerState& worker, JobCollectives& collectives)
      : worker_(worker), collectives_(collectives), stored_(worker.spec.tensors.size()) {}

  /// Every active rank calls it. Throws MismatchError if they differ in one of the `compared`
  /// parameters.
  void check_replicas(const std::string& what, const std::vector<bool>& compared);

  /// Every active rank calls it, and each that `is_current` uploads a different part. Ranks that
  /// have drifted apart are named, and the lowest then uploads all.
  void take_together(const std::string& what, bool is_current, bool with_buffers);
  /// One rank alone: returns once what it has now is durable.
  void checkpoint();
  /// Gives the optimizer the state of the last snapshot.
  void restore_state();

  /// The servers have just been given this worker's weights, or it theirs.
  void note_stored_weights();

 private:
  /// The model and the optimizer's state at one moment.
  struct Contents {
    std::vector<TensorView> values;
    std::vector<StateTensor> state;
    /// One for each value, with 0 for those that are not compared, and one for all of the state.
    JobCollectives::Integers hashes;
  };
  struct Share {
    size_t index = 0;
    size_t count = 1;
  };

  Contents capture(bool with_buffers);
  int64_t hash_of(const TensorView& tensor) const;
  /// Says where two ranks differ, if any do. A rank that is not `is_current` only listens.
  std::optional<std::string> find_drift(const std::string& what,
                                        const JobCollectives::Integers& hashes, bool is_current);
  void upload(const Contents& contents, const std::vector<bool>& wanted, Share share,
              uint64_t digest);
  void upload_state(std::span<const StateTensor> state, Share share);

  WorkerState& worker_;
  JobCollectives& collectives_;
  /// Per tensor: the hash of the servers' copy, as far as this rank knows. Frozen weights need not
  /// travel again.
  JobCollectives::Integers stored_;
  bool has_warned_ = false;
};

}  // namespace shardstep
