#pragma once

#include <deque>
#include <map>
#include <optional>
#include <set>
#include <vector>

#include "server/coordinator/decision_broadcaster.h"
#include "server/coordinator/open_job_rounds.h"
#include "server/coordinator/slot_window.h"

namespace shardstep {

/// Leases the slots of an elastic job's steps, lowest first, to whichever workers ask.
///
/// A slot is delivered once it is committed and every shard holds its gradient. It then needs
/// nothing more of its worker, and any other is simply leased again, under a higher attempt. A step
/// is decided when all its slots are delivered, and provisionally when all are committed.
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
  struct Slot {
    uint32_t attempt = 0;
    /// Until it is delivered.
    std::optional<uint32_t> holder;
    /// A script that raises gives its slot back on the way out.
    std::optional<uint32_t> given_back_by;
    bool accepted = false;
    std::optional<Time> computing_since;
    bool is_committed = false;
    /// How many of its holders have been lost, and how many have taken too long.
    uint32_t losses = 0;
    uint32_t overruns = 0;
  };
  struct Applicant {
    uint32_t worker;
    uint64_t until;
    std::string batching;
    Time since;
  };

  void on_arrival(uint32_t /*worker*/, msg::Started& /*started*/) override {}
  void on_departure(uint32_t worker, bool is_lost) override;
  void on_turn_message(uint32_t worker, Message& message) override;
  void give_turns() override;

  void on_commit(uint32_t worker, msg::Commit commit);
  void deliver(uint32_t worker);
  /// These two may return null. The second frees the slot.
  Slot* held_by(uint32_t worker);
  Slot* release(uint32_t worker);
  void fold();
  void decide_step();
  /// Answers at once those of `arrivals_` that need no slot, or may not have one.
  void sort_arrivals();
  /// Turns the applicant away, and returns false, if it cuts its data unlike the others.
  bool admit_batching(const Applicant& applicant);
  /// The lowest that is free, else one whose holder is overdue.
  std::optional<uint32_t> slot_to_lease();
  void free_all();
  void lease(uint32_t worker, std::optional<uint32_t> slot);

  DecisionBroadcaster broadcaster_;
  uint64_t round_;
  std::vector<Slot> slots_;
  /// By slot, for those that are committed.
  std::vector<msg::Commit> commits_;
  std::set<uint32_t> free_;
  /// By seat.
  std::map<uint32_t, uint32_t> held_;
  size_t committed_ = 0;
  /// Whether the shards have a provisional decision for these very commits.
  bool is_announced_ = false;
  Time last_delivery_;
  /// The slots below it have been folded.
  uint32_t folded_ = 0;
  SlotWindow window_;
  Time next_overdue_check_;
  std::deque<Applicant> arrivals_;
  std::deque<Applicant> applicants_;
  /// The seats in either of those two.
  std::set<uint32_t> applying_;
  /// By seat: the round whose progress the worker has.
  std::map<uint32_t, uint64_t> told_;
  /// By seat: the loader that each worker was last admitted with.
  std::map<uint32_t, Applicant> loaders_;
  /// That of the last worker that was lost, which its replacement must match.
  std::optional<Applicant> lost_loader_;
};

}  // namespace shardstep
