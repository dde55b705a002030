#pragma once

#include <set>

#include "common/net/reconnecting_socket.h"
#include "server/runtime/log.h"

namespace shardstep {

/// Decides which connections a server takes, as ZeroMQ's ZAP handler. Until it has said yes, no
/// message of a peer reaches the server.
class Authenticator {
 public:
  /// It must be made before the context's sockets listen. Throws UsageError for a client's key.
  Authenticator(zmq::context_t& context, const Access& access, size_t connection_limit);

  zmq::pollitem_t poll_item() { return {requests_.handle(), 0, ZMQ_POLLIN}; }
  /// Answers every request that is waiting. `connections` counts those that are asking too.
  void answer(size_t connections);

  size_t connection_limit() const { return connection_limit_; }
  uint64_t denied() const { return denied_; }

 private:
  bool admits(const std::vector<zmq::message_t>& request) const;

  zmq::socket_t requests_;
  std::optional<std::string> token_;
  /// In Z85. Empty unless keys are in use.
  std::set<std::string> public_keys_;
  size_t connection_limit_;
  uint64_t denied_ = 0;
  ThrottledLog log_;
};

}  // namespace shardstep
