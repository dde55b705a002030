#pragma once

#include <map>
#include <optional>
#include <set>
#include <vector>

#include "server/coordinator/checkpoint_scheduler.h"
#include "server/coordinator/collective_monitor.h"
#include "server/coordinator/decision_broadcaster.h"
#include "server/coordinator/rounds.h"
#include "server/coordinator/snapshot_collector.h"

namespace shardstep {

/// The rounds of a job whose every rank takes part in each: one commit from each makes a decision.
/// An open job is created through them, by its first worker.
class FixedRounds final : public Rounds {
 public:
  /// `first_groups` are the parameter groups as this run's script made them.
  FixedRounds(CoordinatorContext& context, CheckpointScheduler& scheduler,
              std::vector<Hyperparameters> first_groups, uint64_t round);

  void on_worker_message(uint32_t worker, Message& message) override;
  void on_shard_message(uint32_t shard, Message& message) override {
    broadcaster_.on_shard_message(shard, message);
  }
  void on_worker_lost(uint32_t worker, const std::string& what) override;
  void advance() override;
  bool closed() const override { return closed_; }
  std::string waiting_for() const override;
  uint64_t round() const { return round_; }
  /// Stops before a round that every rank has committed, and can send again to another run.
  void pause() { pause_ = std::max(pause_, Pause::kWanted); }
  void resume() { pause_ = Pause::kNone; }
  bool is_paused() const { return pause_ == Pause::kReached; }
  /// Whether the workers have state that does not come with every step.
  bool withholds_state() const { return withholds_state_ || steps_on_workers(context_.spec); }

  void on_collectives(uint32_t rank, const msg::CollectiveActivity& activity) {
    collectives_.on_activity(rank, activity, round_);
  }
  uint64_t collective_calls() const { return collectives_.calls(); }
  /// A collective cannot end without a rank that has gone. `waiter` is a sentence on who waits.
  void on_awaited_rank_gone(uint32_t rank, const std::string& waiter);

 private:
  void on_commit(uint32_t rank, msg::Commit commit);
  void on_report(uint32_t rank, msg::Report* report);
  void on_abort(uint32_t rank, const msg::Abort& abort);
  void on_leave(uint32_t rank);
  void on_checkpoint(uint32_t rank, const msg::Checkpoint& request);
  void ask_for_report(uint32_t rank);
  void describe_version();
  /// Whether no report withholds any. It asks for the rest if a checkpoint is waiting.
  bool has_all_state();
  Progress merged_reports() const;
  void decide_round();

  CoordinatorContext& context_;
  CheckpointScheduler& scheduler_;
  DecisionBroadcaster broadcaster_;
  std::vector<Hyperparameters> first_groups_;

  uint64_t round_;
  enum class Pause { kNone, kWanted, kAnnounced, kReached } pause_ = Pause::kNone;
  // By rank, for this round.
  std::map<uint32_t, msg::Commit> commits_;
  std::map<uint32_t, msg::Report> reports_;
  std::set<uint32_t> asked_;
  bool has_new_reports_ = false;
  /// When the round's last commit so far came, and how long the others have waited for it in all.
  Time last_commit_;
  double waited_seconds_ = 0;
  /// Whether any rank has registered state.
  bool stateful_ = false;
  bool withholds_state_ = false;

  /// Why a rank left between rounds. It fails the job when another rank needs the next round.
  std::optional<Error> departure_;
  uint32_t departed_rank_ = 0;
  bool closed_ = false;
  CollectiveMonitor collectives_{context_, commits_};
  SnapshotCollector snapshots_{context_, scheduler_};
};

}  // namespace shardstep
