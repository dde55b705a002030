#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "common/job/hyperparameters.h"
#include "server/coordinator/coordinator_context.h"
#include "server/protocol/restored_job.h"
#include "storage/checkpoint/job_folder.h"

namespace shardstep {

/// Finds out what the servers hold of a job, and has them load its newest checkpoint that is whole.
/// It fails the job rather than start it afresh over files that it cannot use.
class RestoreCoordinator {
 public:
  explicit RestoreCoordinator(CoordinatorContext& context) : context_(context) {}

  /// `continuation` is null unless the workers have one.
  void start(const msg::Continuation* continuation);
  /// As in Begin.
  uint64_t lineage() const { return lineage_; }
  /// Returns false if the message is not for it.
  bool on_message(uint32_t shard, Message& message);

  /// Null until it is done.
  const RestoredJob* result() const { return stage_ == Stage::kDone ? &restored_ : nullptr; }
  std::string waiting_for() const;

 private:
  enum class Stage { kUnstarted, kSurveying, kLoading, kMoving, kSealing, kBeginning, kDone };

  void choose();
  void begin(wire::Source source);
  void take_up(const msg::Describe* description);
  /// Why the folders cannot be this job's, on these servers and in this order.
  std::optional<std::string> objection_to_folders() const;
  /// Why a job without a complete checkpoint may yet not be a new one.
  std::optional<std::string> objection_to_starting() const;
  /// The newest that is not known to be damaged.
  const CheckpointName& candidate() const { return restored_.checkpoints.at(damaged_); }
  void load_newest();
  /// What each may send as Misplaced, if that many shards have values to send.
  uint64_t window_for(uint32_t senders) const;
  void on_all_loaded();
  /// Returns false, having failed the job, if the parts were not saved together.
  bool inherit(const std::map<uint32_t, msg::Loaded>& answers);

  CoordinatorContext& context_;
  Stage stage_ = Stage::kUnstarted;
  std::map<uint32_t, msg::Surveyed> surveys_;
  std::map<uint32_t, msg::Loaded> answers_;
  RestoredJob restored_;
  uint64_t lineage_ = 0;
  bool continues_ = false;
  /// How many of the newest checkpoints have proved damaged. They leave `restored_` at the end.
  size_t damaged_ = 0;
};

}  // namespace shardstep
