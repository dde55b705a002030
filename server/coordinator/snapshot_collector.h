#pragma once

#include <map>
#include <optional>
#include <vector>

#include "server/coordinator/checkpoint_scheduler.h"

namespace shardstep {

/// For a job whose workers run the optimizer. The servers' weights are then only as new as the last
/// snapshot, which all ranks take together when a checkpoint is due, or one alone in checkpoint().
class SnapshotCollector {
 public:
  /// Both must outlive it.
  SnapshotCollector(CoordinatorContext& context, CheckpointScheduler& scheduler)
      : context_(context), scheduler_(scheduler) {}

  /// Has the weights and state with this digest saved. Ranks that ask for the same share a
  /// snapshot.
  void request_checkpoint(uint32_t rank, uint64_t digest);
  /// With the last share the snapshot becomes a version. Throws ProtocolError or UsageError.
  void add(uint32_t rank, msg::Snapshot share);
  /// A round has changed the weights.
  void outdate() { digest_ = 0; }
  /// Whether some rank is waiting for another's share.
  bool is_awaited() const { return !seats_.empty() || !requests_.empty(); }

 private:
  void serve_requests();

  CoordinatorContext& context_;
  CheckpointScheduler& scheduler_;
  /// Of the current version, or 0 if that is no snapshot.
  uint64_t digest_ = 0;
  /// Those whose shares have come.
  std::vector<uint32_t> seats_;
  std::map<uint32_t, uint32_t> serials_;
  /// By rank: the digests of those that wait for `uploader_` to finish.
  std::map<uint32_t, uint64_t> requests_;
  std::optional<uint32_t> uploader_;
};

}  // namespace shardstep
