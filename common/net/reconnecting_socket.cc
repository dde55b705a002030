#include "common/net/reconnecting_socket.h"

#include <array>
#include <atomic>
#include <cstring>

#include <fmt/format.h>

#include "common/base/text.h"
#include "common/os/posix.h"

namespace shardstep {
namespace {

constexpr std::chrono::milliseconds kPauseBetweenLookups(200);

/// As Access::kind(), from the mechanism in the server's ZMTP 3 greeting. Empty if it has none.
/// ZeroMQ itself does not tell, and often sees no more of a mismatch than a closed connection.
std::string_view secret_wanted_by(const Address& address) {
  using namespace std::string_view_literals;
  constexpr std::string_view kSignatureAndVersion = "\xFF\0\0\0\0\0\0\0\1\x7F\3"sv;
  constexpr size_t kMechanismAt = 12;
  constexpr size_t kEnough = kMechanismAt + 6;
  zmq::context_t context;
  zmq::socket_t stream(context, zmq::socket_type::stream);
  stream.set(zmq::sockopt::linger, 0);
  dial(stream, address);
  std::string handshake;
  bool has_spoken = false;
  for (const Time end = Clock::now() + std::chrono::seconds(1);
       handshake.size() < kEnough && Clock::now() < end;) {
    std::array<zmq::pollitem_t, 1> items = {{{stream.handle(), 0, ZMQ_POLLIN}}};
    poll(items, end);
    const auto frames = receive(stream, true);
    if (!frames) continue;
    handshake.append(frames->header.at<char>(), frames->header.size());
    if (std::exchange(has_spoken, true)) continue;
    try {
      stream.send(zmq::buffer(frames->route), zmq::send_flags::sndmore | zmq::send_flags::dontwait);
      stream.send(zmq::buffer(kSignatureAndVersion), zmq::send_flags::dontwait);
    } catch (const zmq::error_t&) {
      return {};
    }
  }
  if (handshake.size() < kEnough || handshake[0] != kSignatureAndVersion[0]) return {};
  const std::string_view name = std::string_view(handshake).substr(kMechanismAt);
  if (name.starts_with("CURVE")) return "key";
  return name.starts_with("PLAIN") ? "token" : name.starts_with("NULL") ? "none" : "";
}

}  // namespace

SocketMonitor::SocketMonitor(zmq::context_t& context, zmq::socket_t& watched, int events)
    : watched_(watched), events_(context, zmq::socket_type::pair) {
  static std::atomic<uint64_t> count = 0;
  const std::string endpoint = fmt::format("inproc://monitor-{}", ++count);
  events_.set(zmq::sockopt::linger, 0);
  events_.set(zmq::sockopt::rcvhwm, 0);
  events_.connect(endpoint);
  if (zmq_socket_monitor(watched.handle(), endpoint.c_str(), events) != 0) throw zmq::error_t();
}

// ZeroMQ's I/O thread would block for ever on an event that nobody is left to take.
SocketMonitor::~SocketMonitor() { zmq_socket_monitor(watched_.handle(), nullptr, 0); }

std::optional<SocketMonitor::Event> SocketMonitor::next() {
  const auto frames = receive(events_, false);
  if (!frames) return std::nullopt;
  Event event;
  std::memcpy(&event.kind, frames->header.data(), sizeof event.kind);
  std::memcpy(&event.value, frames->header.data() + sizeof event.kind, sizeof event.value);
  return event;
}

ReconnectingSocket::ReconnectingSocket(zmq::context_t& context, Address address,
                                       const Access& access)
    : address_(std::move(address)),
      secret_kind_(access.kind()),
      socket_(make_dealer(context, access)),
      monitor_(context, socket_, ZMQ_EVENT_ALL) {
  if (is_numeric_host(address_.host)) {
    endpoint_ = address_;
    dial(socket_, endpoint_);
  } else {
    lookup_.emplace(address_.host, Duration::zero());
  }
}

bool ReconnectingSocket::send(Message message) {
  if (was_connected_ || endpoint_ == address_) return shardstep::send(socket_, message);
  unsent_.push_back(std::move(message));
  return true;
}

void ReconnectingSocket::add_poll_items(std::vector<zmq::pollitem_t>& items) {
  items.insert(items.end(), {{socket_.handle(), 0, ZMQ_POLLIN},
                             monitor_.poll_item(),
                             {nullptr, lookup_ ? lookup_->fd() : -1, ZMQ_POLLIN}});
}

std::optional<ReconnectingSocket::News> ReconnectingSocket::next_news() {
  while (const auto event = monitor_.next()) {
    if (event->kind == ZMQ_EVENT_CONNECTED) {
      keep_from_forked_children(event->value);
      was_connected_ = is_connected_ = true;
      for (const Message& message : std::exchange(unsent_, {})) shardstep::send(socket_, message);
      return News::kConnected;
    }
    if (event->kind == ZMQ_EVENT_HANDSHAKE_FAILED_AUTH) {
      return event->value == kStatusDenied ? News::kDenied : News::kFull;
    }
    if (event->kind == ZMQ_EVENT_HANDSHAKE_FAILED_PROTOCOL ||
        event->kind == ZMQ_EVENT_HANDSHAKE_FAILED_NO_DETAIL) {
      return News::kNoHandshake;
    }
    if (event->kind == ZMQ_EVENT_HANDSHAKE_SUCCEEDED) failed_handshakes_ = 0;
    if (event->kind == ZMQ_EVENT_DISCONNECTED || event->kind == ZMQ_EVENT_CONNECT_RETRIED) {
      is_connected_ = false;
      if (!lookup_ && endpoint_ != address_) lookup_.emplace(address_.host, kPauseBetweenLookups);
      if (event->kind == ZMQ_EVENT_DISCONNECTED) return News::kBroken;
      if (!was_connected_) return News::kRefused;
    }
  }
  return lookup_ && lookup_->is_done() ? use_lookup() : std::nullopt;
}

std::optional<ReconnectingSocket::News> ReconnectingSocket::use_lookup() {
  const auto host = lookup_->result();
  lookup_.reset();
  const bool has_endpoint = !endpoint_.host.empty();
  if (!host && !has_endpoint) {
    lookup_.emplace(address_.host, kPauseBetweenLookups);
    return News::kUnknownHost;
  }
  if (!host || *host == endpoint_.host || is_connected_) return std::nullopt;
  if (has_endpoint) cancel_dial(socket_, endpoint_);
  endpoint_ = {*host, address_.port};
  dial(socket_, endpoint_);
  return std::nullopt;
}

std::optional<Error> ReconnectingSocket::refusal(News news) {
  const auto denied = [&](std::string_view why) {
    return AccessError(fmt::format("server {} {}", printable(address_.str()), why));
  };
  if (news == News::kFull) {
    return UnavailableError(fmt::format(
        "server {} has as many connections as its --max-connections.", printable(address_.str())));
  }
  if (news == News::kDenied) {
    return denied(secret_kind_ == "key" ? "does not have this key among its clients."
                                        : "has another token than this one.");
  }
  // Whatever else is at the address fails every handshake, and is not asked again and again.
  if (news != News::kNoHandshake || ++failed_handshakes_ > 2) return std::nullopt;
  const std::string_view wanted = secret_wanted_by(endpoint_);
  if (wanted.empty()) return std::nullopt;
  if (wanted == secret_kind_) {
    // A server that cannot decrypt the first message hangs up. So does one that dies, but once.
    if (wanted != "key" || failed_handshakes_ < 2) return std::nullopt;
    return denied("cannot read this key's messages. The key is from another `shardstep keygen`.");
  }
  const std::string given =
      secret_kind_ == "none" ? "none is given" : fmt::format("a {} is given", secret_kind_);
  if (wanted == "none") {
    return denied(fmt::format("has no access control, and {}. Give the server one too.", given));
  }
  return denied(fmt::format("needs a {}, and {}. Set {}.", wanted, given,
                            wanted == "key" ? "SHARDSTEP_KEY_FILE" : "SHARDSTEP_TOKEN_FILE"));
}

const char* describe(ReconnectingSocket::News news) {
  if (news == ReconnectingSocket::News::kRefused) return "refuses connections or cannot be reached";
  if (news == ReconnectingSocket::News::kUnknownHost)
    return "has a host name that does not resolve";
  return "hangs up without answering as a Shardstep server";
}

}  // namespace shardstep
