#pragma once

#include <atomic>
#include <memory>
#include <optional>
#include <span>
#include <string>

#include <zmq.hpp>

#include "common/base/clock.h"
#include "common/net/access.h"
#include "common/net/address.h"
#include "common/wire/message.h"

// Messages over ZeroMQ sockets. Nothing here blocks on a peer, and a socket belongs to one thread.
//
// Sending has no high-water mark: ZeroMQ counts messages and not bytes, and drops or stalls at the
// mark. Credits bound pushes instead, a round bounds replies, and a Backlog shows who does not
// read.

namespace shardstep {

zmq::socket_t make_dealer(zmq::context_t& context, const Access& access);
/// Makes a DEALER keep trying to reach `address`, whose host must be numeric: ZeroMQ would look a
/// name up on its I/O thread, and hold up every connection meanwhile. Throws UnavailableError.
void dial(zmq::socket_t& socket, const Address& address);
/// Undoes dial(). What is queued for that address is dropped.
void cancel_dial(zmq::socket_t& socket, const Address& address);

/// It admits whom the context's ZAP handler does, which must be there before it listens.
zmq::socket_t make_router(zmq::context_t& context, const Access& access);
/// Binds a ROUTER to `address`, whose port is filled in if it was 0. Throws UnavailableError.
void listen(zmq::socket_t& socket, Address& address);

/// What has been queued for one peer and has not left yet.
struct Backlog {
  std::atomic<uint64_t> bytes = 0;
  std::atomic<uint64_t> messages = 0;
};

/// Queues `message`, without copying its payload. `route` names the peer of a ROUTER.
/// Returns false if that peer's connection is gone.
bool send(zmq::socket_t& socket, const Message& message, std::string_view route = {},
          const std::shared_ptr<Backlog>& backlog = nullptr);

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
