#pragma once

#include <map>
#include <optional>
#include <set>

#include "server/coordinator/decision_broadcaster.h"
#include "server/coordinator/open_job_rounds.h"

namespace shardstep {

/// Decides the rounds of a job of local steps. Each is an ordinary step of the shards, over one
/// fragment, whose gradients are how far the workers have moved from the global weights.
///
/// A round's first commit starts the grace. Halfway through it the other workers are hurried, and
/// at its end the round goes on without them. A push counts only in the round that its worker's
/// lease names, and a worker has that round's weights before it pushes. So none is ever stale.
class LocalRounds final : public OpenJobRounds {
 public:
  /// `round` is the shards' next one.
  LocalRounds(CoordinatorContext& context, CheckpointScheduler& scheduler, const msg::Attach& first,
              Origin origin, uint64_t round);

  void on_shard_message(uint32_t shard, Message& message) override {
    broadcaster_.on_shard_message(shard, message);
  }
  std::string waiting_for() const override;

 private:
  struct Participant {
    enum class State {
      kWorking,
      /// Its pushes are still on their way.
      kCommitted,
      kDelivered,
      /// It has no lease for this round, and nobody waits for it until it has.
      kLate,
      /// It has pushed all its work, and waits for the others to.
      kFinished
    };

    State state = State::kWorking;
    uint32_t slot = 0;
    uint32_t attempt = 0;
    /// It began this round after the others, and so cannot reach its end in time.
    bool is_behind = false;
    bool is_hurried = false;
    /// For kFinished: it has yet to hear that all are.
    bool awaits_end = false;
    msg::Commit commit;
  };
  using State = Participant::State;

  void on_arrival(uint32_t /*worker*/, msg::Started& /*started*/) override {}
  void on_departure(uint32_t worker, bool is_lost) override;
  void on_turn_message(uint32_t worker, Message& message) override;
  void give_turns() override;

  void on_commit(Participant& participant, msg::Commit commit);
  /// Answers a Request, or a push that was late.
  void take_on(uint32_t worker);
  std::optional<uint32_t> free_slot(uint32_t worker) const;
  void lease(uint32_t worker, bool counted);
  /// Hurries those whose time it is. Returns whether the round is to wait longer.
  bool waits();
  void decide_round();
  void release_finished();
  /// The first worker in that state.
  std::optional<uint32_t> find(State state) const;
  bool lacks_launched_workers() const;

  DecisionBroadcaster broadcaster_;
  const uint64_t first_round_;
  uint64_t round_;
  uint64_t due_at_;
  uint32_t attempts_ = 0;
  /// By seat.
  std::map<uint32_t, Participant> participants_;
  /// The seats that are owed a lease.
  std::set<uint32_t> applicants_;
  // Of this round: the first commit, and the first from a worker that trains on.
  std::optional<Time> opened_at_;
  std::optional<Time> grace_from_;
  uint32_t launched_ = 0;
};

}  // namespace shardstep
