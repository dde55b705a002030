#pragma once

#include "server/protocol/job_state_machine.h"

namespace shardstep {

/// A server's part in one run of a replicated job. While it lasts the server joins no other, and
/// when it is finished Node parks the server's copies.
class Membership final : public JobStateMachine {
 public:
  /// `claim` has been checked.
  Membership(ServerContext& server, Epoch epoch, const msg::Claim& claim, Peer election)
      : JobStateMachine(server, epoch, *claim.spec, *claim.map),
        election_(election),
        place_(static_cast<uint32_t>(claim.record->place)) {}

  Peer election() const { return election_; }
  /// This server's in the list.
  uint32_t place() const { return place_; }
  /// Whether the run was saved, so that nothing of it need be kept.
  bool has_ended() const { return has_ended_; }

  /// Stores `record`, and then calls `then` with any failure.
  void store(const JobRecord& record, std::function<void(const IoTask::Outcome&)> then) const {
    out().io_task(
        election_lane(spec().name),
        [folder = out().server().folder_of(spec().name), record] { write_record(folder, record); },
        std::move(then));
  }
  void confirm() const { out().send(election_, msg::Claimed{}); }
  void resign(const Error& why) {
    out().send(election_, msg::Resign{.code = why.exit_code(), .text = why.what()});
    set_finished();
  }

  std::vector<Peer> peers() const override { return {election_}; }
  void on_message(Peer /*from*/, Message& message) override {
    has_ended_ = message.as<msg::End>() != nullptr;
    expect(has_ended_ || message.as<msg::Failure>() != nullptr,
           "an election's message is out of turn");
    set_finished();
  }
  void on_peer_lost(Peer peer, const std::string& what) override {
    if (peer != election_) return;
    const PeerLostError why(
        out().labelled("the coordinator at " + out().coordinator_address() + " " + what));
    out().log(why);
    resign(why);
  }

 private:
  Peer election_;
  uint32_t place_;
  bool has_ended_ = false;
};

}  // namespace shardstep
