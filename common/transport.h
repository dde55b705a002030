#pragma once

#include <optional>
#include <span>
#include <string>

#include <zmq.hpp>

#include "common/address.h"
#include "common/clock.h"
#include "common/message.h"

// Messages over ZeroMQ sockets. Nothing here blocks on a peer, and a socket belongs to one thread.
//
// Sockets have no high-water mark: ZeroMQ counts messages and not bytes, and drops or stalls at
// the mark. Credits bound pushes instead, and a round bounds replies.

namespace shardstep {

zmq::socket_t make_dealer(zmq::context_t& context);
/// Makes a DEALER keep trying to reach `address`. Throws UnavailableError.
void dial(zmq::socket_t& socket, const Address& address);

/// A ROUTER bound to `address`, whose port is filled in if it was 0. Throws UnavailableError.
zmq::socket_t listen(zmq::context_t& context, Address& address);

/// The host's numeric address, IPv4 if it has one. Nothing if it does not resolve.
std::optional<std::string> resolve(const std::string& host);

/// Queues `message`, without copying its payload. `route` names the peer of a ROUTER.
/// Returns false if that peer's connection is gone.
bool send(zmq::socket_t& socket, const Message& message, std::string_view route = {});

/// A message as it arrived, not yet checked.
struct Frames {
  std::string route;
  Bytes header;
  Bytes payload;
  bool too_many = false;

  /// Throws ProtocolError.
  Message decode() &&;
};

/// The next message, if one is waiting. Its frames are aligned for any scalar.
std::optional<Frames> receive(zmq::socket_t& socket, bool routed);

/// Waits until an item is ready, a signal arrives or `deadline` passes.
void poll(std::span<zmq::pollitem_t> items, std::optional<Time> deadline);

}  // namespace shardstep
