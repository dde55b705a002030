#pragma once

#include <optional>
#include <set>
#include <string>
#include <vector>

#include "server/coordinator/coordinator_context.h"
#include "server/coordinator/restore_coordinator.h"

namespace shardstep {

/// Takes one checkpoint at a time from the order to the pruning of older ones. Every shard makes
/// its part durable, shard 0 marks it, and only then do the others mark it and anything is removed.
class SaveCoordinator {
 public:
  SaveCoordinator(CoordinatorContext& context, const RestoredJob& restored);

  bool busy() const { return stage_ != Stage::kIdle; }
  /// One that `seeds` brings the backups up to date.
  void start(uint64_t version, const Progress& progress, const StateIndex& index, bool seeds);
  uint64_t job_id() const { return job_id_; }
  uint64_t runs() const { return runs_; }
  /// When this answer is the last: why the checkpoint failed, or an empty text if it is durable.
  std::optional<std::string> on_saved(uint32_t shard, const msg::Saved& answer);
  std::string waiting_for() const;

 private:
  enum class Stage { kIdle, kWriting, kMarking, kPruning };

  /// Has the first `shards` shards mark and prune.
  void mark(Stage stage, uint32_t shards);
  std::vector<CheckpointName> retained_with_new() const;

  CoordinatorContext& context_;
  uint64_t job_id_;
  uint64_t runs_;
  /// Newest first.
  std::vector<CheckpointName> retained_;
  /// Of the checkpoint that is under way, or of the last one.
  CheckpointName name_;

  Stage stage_ = Stage::kIdle;
  std::set<uint32_t> awaited_;
  std::string error_;
  Time began_;
};

}  // namespace shardstep
