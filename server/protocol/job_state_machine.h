#pragma once

#include <string>
#include <utility>
#include <vector>

#include "server/protocol/run_context.h"

namespace shardstep {

/// What a server's parts in a job, such as Coordinator and Shard, have in common. Node watches
/// their peers for them, and drops them once they are finished.
class JobStateMachine {
 public:
  JobStateMachine(ServerContext& server, Epoch epoch, JobSpec spec, ShardMap map = {})
      : out_(server, epoch, std::move(spec), std::move(map)) {}
  JobStateMachine(const JobStateMachine&) = delete;
  JobStateMachine& operator=(const JobStateMachine&) = delete;
  virtual ~JobStateMachine() = default;

  Epoch epoch() const { return out_.epoch(); }
  const JobSpec& spec() const { return out_.spec(); }
  const ShardMap& map() const { return out_.map(); }
  bool finished() const { return finished_; }

  virtual std::vector<Peer> peers() const = 0;
  /// Throws ProtocolError if the sender is at fault.
  virtual void on_message(Peer from, Message& message) = 0;
  /// `what` completes "the peer ...". Does nothing if `peer` is not one of peers().
  virtual void on_peer_lost(Peer peer, const std::string& what) = 0;
  virtual void on_tick() {}
  virtual msg::Heartbeat heartbeat() const { return {}; }

 protected:
  const RunContext& out() const { return out_; }
  void set_finished() { finished_ = true; }

 private:
  RunContext out_;
  bool finished_ = false;
};

}  // namespace shardstep
