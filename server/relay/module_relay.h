#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <utility>

#include "server/protocol/run_context.h"

namespace shardstep {

/// Pairs the callers of remote modules with their hosts, and passes on what each end sends, as a
/// state machine. It knows nothing of jobs: a job's name only keeps modules' names apart.
class ModuleRelay {
 public:
  /// Pairs count up from `first_pair`. It is random, so a host gets no number from two servers.
  ModuleRelay(ServerContext& server, uint64_t first_pair) : server_(server), pairs_(first_pair) {}

  /// Returns false if the message is about something else. Throws if the sender is at fault.
  bool on_message(Peer from, Message& message);
  /// `what` completes "the peer ...".
  void on_peer_lost(Peer peer, const std::string& what);
  /// Sends heartbeats, and returns when the next are due.
  Time on_tick();

  bool empty() const { return parties_.empty(); }

 private:
  /// A job's, and a module's.
  using Name = std::pair<std::string, std::string>;

  /// A host or a caller.
  struct Party {
    Name name;
    Duration timeout;
    Time last_heard;
    /// A caller's, until it is paired.
    std::optional<std::string> seeking_as;
    /// By pair: the other end.
    std::map<uint64_t, Peer> others;
    /// For what it is to read in place.
    std::optional<BytePool> pool;
    /// By pair: the cost of what it has sent and the server still holds.
    std::map<uint64_t, std::shared_ptr<std::atomic<uint64_t>>> held;
  };

  Party& admit(Peer peer, Name name, uint32_t timeout_ms);
  void on_offer(Peer from, const msg::Offer& offer);
  void answer_seeker(Peer peer, Party& caller);
  void pass_on(Party& sender, const msg::Relay& relay, Bytes piece);
  void unpair(Peer peer, uint64_t pair, const std::string& trouble);

  template <typename Body>
  void send(Peer to, Body body, Bytes payload = {}) {
    server_.effects.sends.push_back({to, Message({}, std::move(body), std::move(payload))});
  }

  ServerContext& server_;
  std::map<Peer, Party> parties_;
  std::map<Name, Peer> hosts_;
  uint64_t pairs_;
};

}  // namespace shardstep
