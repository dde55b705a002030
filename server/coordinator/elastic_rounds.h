#pragma once

#include <list>
#include <map>
#include <optional>
#include <set>
#include <vector>

#include "common/job/metrics.h"
#include "server/coordinator/decision_broadcaster.h"
#include "server/coordinator/leases/loop_roster.h"
#include "server/coordinator/leases/slot_affinity.h"
#include "server/coordinator/open_job_rounds.h"

namespace shardstep {

/// Leases the slots of an elastic job's steps to whichever workers ask.
///
/// A slot is delivered once it is committed and every shard holds its gradient. It then needs
/// nothing more of its worker, and any other is simply leased again, under a higher attempt. A step
/// is decided when all its slots are delivered, and provisionally when all are committed.
///
/// Between two steps it leases other tasks in the same way, and the shards hear nothing of those.
class ElasticRounds final : public OpenJobRounds {
 public:
  /// `round` is the shards' next one.
  ElasticRounds(CoordinatorContext& context, CheckpointScheduler& scheduler,
                const msg::Attach& first, Origin origin, uint64_t round);

  void on_shard_message(uint32_t shard, Message& message) override {
    broadcaster_.on_shard_message(shard, message);
  }
  std::string waiting_for() const override;

 private:
  using Task = wire::Task;

  struct Applicant {
    uint32_t worker;
    WorkerLoop loop;
    Time since;
    Task task = Task::Gradient;

    /// How many leases its task has, if that is not Task::Gradient.
    uint32_t task_size() const { return task == Task::Validation ? loop.validation_batches : 1; }
  };

  void on_arrival(uint32_t /*worker*/, msg::Started& /*started*/) override {}
  void on_departure(uint32_t worker, bool is_lost) override;
  void on_turn_message(uint32_t worker, Message& message) override;
  void give_turns() override;

  void on_request(uint32_t worker, const msg::Request& request);
  void on_commit(uint32_t worker, msg::Commit commit);
  void on_result(uint32_t worker, uint32_t slot, const msg::TaskResult& result);
  void deliver(uint32_t worker);
  void fold();
  void decide_step();
  void sum_validation();
  /// Starts `leases_` afresh. Those who wait are sorted again, since they may now want another
  /// task.
  void begin_task(Task task, uint32_t size);

  /// Answers at once those of `arrivals_` that need no lease, or may not have one.
  void sort_arrivals();
  std::optional<Task> task_for(const WorkerLoop& loop) const;
  /// Between steps: takes up the first of the tasks that applicants can do.
  void choose_task();
  void give_leases();
  /// Frees a slot whose holder is overdue.
  std::optional<uint32_t> take_over();
  void lease(const Applicant& applicant, std::optional<uint32_t> slot);
  /// As "slot 2 of step 7".
  std::string describe(uint32_t slot) const;

  DecisionBroadcaster broadcaster_;
  uint64_t round_;
  /// What `leases_` are for.
  Task task_ = Task::Gradient;
  LeaseTable leases_;
  /// The leases below it have been added up: by the shards, or in `validation_`.
  uint32_t folded_ = 0;
  /// By slot, for those that are committed.
  std::vector<msg::Commit> commits_;
  /// Whether the shards have a provisional decision for these very commits.
  bool is_announced_ = false;
  /// The sum so far, and by number the batches that have come before their turn.
  Metrics validation_;
  std::map<uint32_t, Metrics> early_batches_;
  Time last_delivery_;
  SlotWindow window_;
  SlotAffinity affinity_;
  LoopRoster roster_;
  Time next_overdue_check_;
  std::list<Applicant> arrivals_;
  std::list<Applicant> applicants_;
  /// The seats in either of those two.
  std::set<uint32_t> applying_;
  /// The seats that have the job's progress as it is.
  std::set<uint32_t> told_;
};

}  // namespace shardstep
