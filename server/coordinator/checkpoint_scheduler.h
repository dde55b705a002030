#pragma once

#include <optional>
#include <string>
#include <vector>

#include "server/coordinator/save_coordinator.h"

namespace shardstep {

/// Knows the two versions that the shards hold, and decides when one is saved.
///
/// The current version is the one that the last decided round makes. The restore point is the last
/// one before it that could be saved. It is what is left if a worker dies in the middle of a round,
/// or before it has told the state that it keeps beside the weights.
class CheckpointScheduler {
 public:
  CheckpointScheduler(CoordinatorContext& context, const RestoredJob& restored);

  uint64_t steps() const { return current_.progress.steps; }
  const Progress& progress() const { return current_.progress; }
  /// Whether the job has had its first weights and optimizer state.
  bool created() const { return created_; }

  /// Fills in what the workers know of the current version.
  void describe(Progress progress);
  /// Replaces all that is known of the current version.
  void amend(Progress progress);
  /// The workers have state for the current version that they have not told.
  void doubt_description();
  /// Whether the next round must wait, since the current version has yet to be saved.
  bool holds_back() const { return due_ && current_.whole; }

  /// A decided round makes a new version, which has `progress`. Unless it is `described`, that is
  /// not all. Only a job of local steps sets its `steps`. Returns true if the version before
  /// becomes the restore point.
  bool advance(const msg::Decision& decision, Progress progress, bool described);

  /// The same for a snapshot, which has yet to be described. Where the workers run the optimizer,
  /// no other version is whole.
  bool advance_to_snapshot();
  bool is_savable() const { return current_.savable(); }
  /// Whether the newest checkpoint is of the current version.
  bool is_saved() const { return saved_ == current_; }
  /// Whether some backup has yet to be brought up to date by a checkpoint.
  bool is_seeding() const { return is_seeding_; }
  /// Whether a checkpoint is wanted that has not begun.
  bool is_due() const { return due_; }

  void make_due() { due_ = true; }
  /// To be called after any event, once the shards have been told of any new version.
  void save_if_due();
  /// Saves the current version as soon as it can be, and the restore point meanwhile.
  void request();
  /// Saves the current version, and then sends `worker` Checkpointed.
  void request_for(uint32_t worker);
  /// Saves the newest version that can be, of those that every shard has: up to `version`. It is
  /// the run's last word, so it is tried until it succeeds.
  void finish(uint64_t version);
  /// Whether nothing is being saved or is to be.
  bool settled() const { return !saver_.busy() && !holds_back(); }
  /// Whether there is a checkpoint to return to, or the attempt at the first one has failed.
  bool has_tried() const { return saved_ || failures_ > 0; }
  /// Why the last attempt failed. Empty if it did not.
  const std::string& error() const { return error_; }

  void on_saved(uint32_t shard, const msg::Saved& answer);
  void on_tick();
  std::string waiting_for() const;

 private:
  struct Version {
    uint64_t number = 0;
    Progress progress;
    /// Not halfway through the rounds that create the job or set its state.
    bool whole = false;
    bool described = false;

    bool savable() const { return whole && described; }
    bool operator==(const Version&) const = default;
  };

  /// Makes the current version the restore point, if it can be saved.
  bool keep_current();
  /// Tells shard 0 of the current version, for the coordinator of the next run.
  void share() const;
  void save(const Version& version);
  void release(std::vector<uint32_t>& workers, const std::string& error) const;

  CoordinatorContext& context_;
  SaveCoordinator saver_;
  /// Only kept for an asynchronous job.
  StateIndex index_;
  Version current_;
  std::optional<Version> restore_point_;
  bool created_ = false;
  bool finishing_ = false;

  bool due_ = false;
  bool is_seeding_ = false;
  /// Whether `saving_` would end that.
  bool saving_seeds_ = false;
  std::optional<Version> saving_;
  std::optional<Version> saved_;
  std::string error_;
  uint64_t failures_ = 0;
  Time last_attempt_;
  /// The workers that wait for the checkpoint that is due, and for the one that is under way.
  std::vector<uint32_t> waiting_;
  std::vector<uint32_t> being_served_;
};

}  // namespace shardstep
