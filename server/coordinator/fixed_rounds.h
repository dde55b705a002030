#pragma once

#include <map>
#include <optional>
#include <set>
#include <vector>

#include "server/coordinator/checkpoint_scheduler.h"
#include "server/coordinator/decision_broadcaster.h"
#include "server/coordinator/rounds.h"

namespace shardstep {

/// The rounds of a job whose every rank takes part in each: one commit from each makes a decision.
/// An open job is created through them, by its first worker.
class FixedRounds final : public Rounds {
 public:
  /// `first_groups` are the parameter groups as this run's script made them.
  FixedRounds(CoordinatorContext& context, CheckpointScheduler& scheduler,
              std::vector<Hyperparameters> first_groups);

  void on_worker_message(uint32_t worker, Message& message) override;
  void on_shard_message(uint32_t shard, Message& message) override {
    broadcaster_.on_shard_message(shard, message);
  }
  void on_worker_lost(uint32_t worker, const std::string& what) override;
  void advance() override;
  bool closed() const override { return closed_; }
  std::string waiting_for() const override;
  uint64_t round() const { return round_; }
  /// Whether registered state is too large to come with every step.
  bool withholds_state() const { return withholds_state_; }

 private:
  void on_commit(uint32_t rank, msg::Commit commit);
  void on_report(uint32_t rank, msg::Report* report);
  void on_abort(uint32_t rank, const msg::Abort& abort);
  void describe_version();
  Progress merged_reports() const;
  void decide_round();

  CoordinatorContext& context_;
  CheckpointScheduler& scheduler_;
  DecisionBroadcaster broadcaster_;
  std::vector<Hyperparameters> first_groups_;

  uint64_t round_ = 0;
  // By rank, for this round.
  std::map<uint32_t, msg::Commit> commits_;
  std::map<uint32_t, msg::Report> reports_;
  std::set<uint32_t> asked_;
  bool has_new_reports_ = false;
  /// Whether any rank has registered state.
  bool stateful_ = false;
  bool withholds_state_ = false;

  /// Why a rank left between rounds. It fails the job when another rank needs the next round.
  std::optional<Error> departure_;
  bool closed_ = false;
};

}  // namespace shardstep
