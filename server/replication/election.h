#pragma once

#include <optional>
#include <vector>

#include "server/coordinator/coordinator.h"
#include "server/replication/planner.h"

namespace shardstep {

/// Wins its server the right to coordinate a run of a replicated job, and then watches the servers
/// for as long as that run lasts. Workers that keep attaching drive it, and it ends without them.
///
/// It polls every server, plans the run, and claims those that are free. A claim succeeds only on a
/// server that has joined no other run since the poll, and a run needs every claim to succeed.
class Election final : public JobStateMachine {
 public:
  Election(ServerContext& server, Epoch epoch, const msg::Attach& first);

  /// Returns the plan if the worker is to begin the run. Otherwise it has answered the worker.
  std::optional<Assignment> attach(Peer worker, const msg::Attach& request);
  /// `coordinator` is that of the plan. It must outlive this, or be finished before an advance().
  void lead(Coordinator& coordinator) { coordinator_ = &coordinator; }
  /// To be called after any event.
  void advance();
  void abandon(const Error& why);

  /// This server's in the list.
  uint32_t place() const { return request_.server; }
  /// Empty once it has a coordinator.
  std::string waiting_for() const { return coordinator_ == nullptr ? stall_.why : ""; }

  std::vector<Peer> peers() const override;
  void on_message(Peer from, Message& message) override;
  void on_peer_lost(Peer peer, const std::string& what) override;
  void on_tick() override;

 private:
  struct Server {
    std::optional<Peer> link;
    bool is_asked = false;
    std::optional<msg::Polled> answer;
    /// The numbers of the polls that last asked it, and that `answer` is to.
    uint64_t asked_in = 0;
    uint64_t answered_in = 0;
    /// Why its link was lost. Empty once it has answered.
    std::string trouble;
    enum class Standing { kOutside, kClaimed, kMember } standing = Standing::kOutside;
  };

  Server* server_at(Peer peer);
  void poll();
  void decide();
  /// Whether some server that has not said that it is free may be about to.
  bool expects_more() const;
  bool has_only_answers_after(uint64_t poll) const;
  void claim(Proposal proposal);
  bool has_won() const;
  void finish(const Message& farewell);

  msg::Attach request_;
  std::vector<Server> servers_;
  const Time began_;
  Time last_attach_;
  uint64_t polls_ = 0;
  /// How many polls there had been when the answers began to give an error.
  std::optional<uint64_t> error_since_;
  /// What a worker is told for now.
  msg::Busy stall_;
  /// What the next worker is told, which ends the election.
  std::optional<Message> verdict_;
  /// From the claims on.
  std::optional<Assignment> plan_;
  Coordinator* coordinator_ = nullptr;
};

}  // namespace shardstep
