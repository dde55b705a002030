#include "common/link.h"

#include <atomic>
#include <cstring>

#include <fmt/format.h>

#include "common/posix.h"

namespace shardstep {

Monitor::Monitor(zmq::context_t& context, zmq::socket_t& watched, int events)
    : watched_(watched), events_(context, zmq::socket_type::pair) {
  static std::atomic<uint64_t> count = 0;
  const std::string endpoint = fmt::format("inproc://monitor-{}", ++count);
  events_.set(zmq::sockopt::linger, 0);
  events_.set(zmq::sockopt::rcvhwm, 0);
  events_.connect(endpoint);
  if (zmq_socket_monitor(watched.handle(), endpoint.c_str(), events) != 0) throw zmq::error_t();
}

// ZeroMQ's I/O thread would block for ever on an event that nobody is left to take.
Monitor::~Monitor() { zmq_socket_monitor(watched_.handle(), nullptr, 0); }

std::optional<Monitor::Event> Monitor::next() {
  const auto frames = receive(events_, false);
  if (!frames) return std::nullopt;
  Event event;
  std::memcpy(&event.kind, frames->header.data(), sizeof event.kind);
  std::memcpy(&event.value, frames->header.data() + sizeof event.kind, sizeof event.value);
  return event;
}

Link::Link(zmq::context_t& context, const Address& address)
    : socket_(make_dealer(context)), monitor_(context, socket_, ZMQ_EVENT_ALL) {
  dial(socket_, address);
}

std::optional<Link::News> Link::next_news() {
  while (const auto event = monitor_.next()) {
    if (event->kind == ZMQ_EVENT_CONNECTED) {
      keep_from_forked_children(event->value);
      was_connected_ = true;
      return News::kConnected;
    }
    if (event->kind == ZMQ_EVENT_DISCONNECTED) return News::kBroken;
    if (event->kind == ZMQ_EVENT_CLOSED) was_refused_ = true;
    if (event->kind == ZMQ_EVENT_CONNECT_RETRIED && !was_connected_) {
      // An attempt that closed no socket never got as far as an address.
      return std::exchange(was_refused_, false) ? News::kRefused : News::kUnknownHost;
    }
  }
  return std::nullopt;
}

const char* describe(Link::News news) {
  if (news == Link::News::kRefused) return "refuses connections or cannot be reached";
  if (news == Link::News::kUnknownHost) return "has a host name that does not resolve";
  return "hangs up without answering as a Shardstep server";
}

}  // namespace shardstep
