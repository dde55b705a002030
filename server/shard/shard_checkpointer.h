#pragma once

#include <functional>
#include <memory>

#include "server/protocol/run_context.h"
#include "server/shard/checkpoint_loader.h"

namespace shardstep {

/// What a folder has of its job. Throws IoError.
msg::Surveyed survey_of(const JobFolder& folder);

/// Carries out a Mark. The kept checkpoints of which a `copy`'s part has come since are marked too.
void mark_and_prune(const JobFolder& folder, const msg::Mark& request,
                    std::optional<uint32_t> copy);

/// Does on disk what a shard's coordinator asks of it, as I/O tasks, and sends the answers.
class ShardCheckpointer {
 public:
  /// Gets the failure, or an empty text.
  using Then = std::function<void(const std::string&)>;

  /// `out` must outlive it.
  ShardCheckpointer(const RunContext& out, ShardLayout layout, Peer coordinator);

  void survey() const;
  /// `rows` is new, or null for a job without any.
  void load(const msg::Load& request, std::shared_ptr<RowEngine> rows);
  /// Of the last load().
  const CheckpointName& loaded() const { return loading_; }
  /// For a Load that `continues`.
  void load_more(const msg::Load& request);
  void add(const msg::Move& move, Bytes values);
  /// Hands what was loaded to `install`, if it is whole.
  void seal(std::function<void(LoadedShard)> install);

  /// If `rows` prove damaged, no later attempt can succeed, so it calls `give_up` and not
  /// `then`.
  void save(const msg::Save& request, ShardContents contents, std::shared_ptr<RowSnapshot> rows,
            Then then, std::function<void(const Error&)> give_up) const;
  void mark(const msg::Mark& request, Then then) const;

 private:
  /// Runs `work` with the job's folder, in the job's lane.
  void io_task(std::function<void(const JobFolder&)> work,
               std::function<void(const IoTask::Outcome&)> then) const;
  /// An I/O task of the restore, whose `then` is called only if `work` succeeds. Damage is answered
  /// as such. Any other failure ends the run, since going back to an older checkpoint would lose
  /// work.
  void restoring(std::function<void(const JobFolder&)> work, std::function<void()> then) const;
  /// Runs `prepare`, reads as much as the window lets it, and sends the results.
  void read(uint64_t window, std::function<void(const JobFolder&, msg::Loaded&)> prepare) const;
  /// Returns work that hands the CheckpointLoader the values which have come from other shards.
  std::function<void()> take_moves();

  const RunContext& out_;
  ShardLayout layout_;
  Peer coordinator_;
  /// Between Load and Seal. Only I/O tasks use it.
  std::shared_ptr<CheckpointLoader> loader_;
  CheckpointName loading_;
  std::vector<std::pair<msg::Move, Bytes>> moved_here_;
};

}  // namespace shardstep
