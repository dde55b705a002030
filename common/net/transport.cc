#include "common/net/transport.h"

#include <cerrno>
#include <memory>

#include <fmt/format.h>

#include "common/net/host_lookup.h"

namespace shardstep {
namespace {

/// ZeroMQ receives smaller frames into a shared buffer, at any alignment. They are also cheaper
/// to copy than to track.
constexpr size_t kSmallFrame = 8192;
/// Beyond this many unread messages from one peer, TCP holds it back.
constexpr int kUnreadMessages = 4096;
constexpr int kHandshakeMs = 10'000;
/// Time for three SYNs. Left alone, the kernel tries an address that has gone for two minutes.
constexpr int kConnectMs = 3500;

/// ZeroMQ's calls fail with EINTR when a signal arrives, even those that do not block.
template <typename Call>
auto uninterrupted(Call call) {
  for (;;) {
    try {
      return call();
    } catch (const zmq::error_t& error) {
      if (error.num() != EINTR) throw;
    }
  }
}

bool is_numeric_ipv6(const std::string& numeric_host) {
  return numeric_host.find(':') != std::string::npos;
}

zmq::socket_t make_socket(zmq::context_t& context, zmq::socket_type type) {
  zmq::socket_t socket(context, type);
  socket.set(zmq::sockopt::linger, 0);
  socket.set(zmq::sockopt::sndhwm, 0);
  socket.set(zmq::sockopt::rcvhwm, 0);
  socket.set(zmq::sockopt::maxmsgsize, limits::kFrameBytes);
  socket.set(zmq::sockopt::tcp_keepalive, 1);
  return socket;
}

/// Keeps a frame's memory, and its place in a backlog, until ZeroMQ's free callback, which may run
/// on any thread.
class FrameHold {
 public:
  FrameHold(Bytes bytes, std::shared_ptr<Backlog> backlog, size_t weight)
      : bytes_(std::move(bytes)), backlog_(std::move(backlog)), weight_(weight) {
    if (!backlog_) return;
    backlog_->bytes += weight_;
    ++backlog_->messages;
  }
  FrameHold(const FrameHold&) = delete;
  FrameHold& operator=(const FrameHold&) = delete;
  ~FrameHold() {
    if (!backlog_) return;
    backlog_->bytes -= weight_;
    --backlog_->messages;
  }

 private:
  Bytes bytes_;
  std::shared_ptr<Backlog> backlog_;
  size_t weight_;
};

zmq::message_t to_frame(const Bytes& bytes, const std::shared_ptr<Backlog>& backlog = nullptr,
                        size_t weight = 0) {
  if (bytes.size() < kSmallFrame && !backlog) return {bytes.data(), bytes.size()};
  auto hold = std::make_unique<FrameHold>(bytes, backlog, weight);
  zmq::message_t frame(
      bytes.data(), bytes.size(), [](void*, void* hint) { delete static_cast<FrameHold*>(hint); },
      hold.get());
  static_cast<void>(hold.release());
  return frame;
}

Bytes from_frame(zmq::message_t frame) {
  const bool aligned = reinterpret_cast<uintptr_t>(frame.data()) % alignof(uint64_t) == 0;
  if (frame.size() < kSmallFrame || !aligned) return Bytes::copy_of(frame.data(), frame.size());
  auto owner = std::make_shared<zmq::message_t>(std::move(frame));
  return {owner, owner->data(), owner->size()};
}

bool send_frame(zmq::socket_t& socket, zmq::message_t frame, bool more) {
  const auto flags =
      zmq::send_flags::dontwait | (more ? zmq::send_flags::sndmore : zmq::send_flags::none);
  return uninterrupted([&] { return socket.send(frame, flags).has_value(); });
}

}  // namespace

zmq::socket_t make_dealer(zmq::context_t& context, const Access& access) {
  zmq::socket_t socket = make_socket(context, zmq::socket_type::dealer);
  if (access.token) {
    socket.set(zmq::sockopt::plain_username, "shardstep");
    socket.set(zmq::sockopt::plain_password, *access.token);
  } else if (access.key) {
    socket.set(zmq::sockopt::curve_serverkey, access.key->server);
    socket.set(zmq::sockopt::curve_publickey, access.key->public_key());
    socket.set(zmq::sockopt::curve_secretkey, access.key->secret);
  }
  return socket;
}

void dial(zmq::socket_t& socket, const Address& address) {
  socket.set(zmq::sockopt::ipv6, is_numeric_ipv6(address.host));
  socket.set(zmq::sockopt::connect_timeout, kConnectMs);
  try {
    uninterrupted([&] { socket.connect("tcp://" + address.str()); });
  } catch (const zmq::error_t& error) {
    throw UnavailableError(fmt::format("cannot connect to {}: {}.", address.str(), error.what()));
  }
}

void cancel_dial(zmq::socket_t& socket, const Address& address) {
  try {
    uninterrupted([&] { socket.disconnect("tcp://" + address.str()); });
  } catch (const zmq::error_t& error) {
    if (error.num() != ENOENT) throw;  // After a protocol error ZeroMQ has given it up by itself.
  }
}

zmq::socket_t make_router(zmq::context_t& context, const Access& access) {
  zmq::socket_t socket = make_socket(context, zmq::socket_type::router);
  socket.set(zmq::sockopt::router_mandatory, true);
  socket.set(zmq::sockopt::backlog, 4096);
  socket.set(zmq::sockopt::rcvhwm, kUnreadMessages);
  socket.set(zmq::sockopt::handshake_ivl, kHandshakeMs);
  socket.set(zmq::sockopt::zap_domain, "shardstep");
  if (access.token) socket.set(zmq::sockopt::plain_server, true);
  if (access.key) {
    socket.set(zmq::sockopt::curve_server, true);
    socket.set(zmq::sockopt::curve_secretkey, access.key->secret);
  }
  return socket;
}

void listen(zmq::socket_t& socket, Address& address) {
  const auto fail = [&](std::string_view why) {
    return UnavailableError(fmt::format("cannot listen on {}: {}", address.str(), why));
  };
  const auto numeric = resolve(address.host);
  if (!numeric) throw fail("the host name does not resolve.");

  socket.set(zmq::sockopt::ipv6, is_numeric_ipv6(*numeric));
  try {
    socket.bind("tcp://" + Address{*numeric, address.port}.str());
  } catch (const zmq::error_t& error) {
    if (error.num() == EADDRINUSE) {
      throw fail("the port is taken. Stop the process that has it, or choose another port.");
    }
    if (error.num() == EADDRNOTAVAIL || error.num() == ENODEV) {
      throw fail("that is not an address of this host.");
    }
    throw fail(fmt::format("{}.", error.what()));
  }
  const std::string bound = socket.get(zmq::sockopt::last_endpoint);
  address.port = static_cast<uint16_t>(std::stoi(bound.substr(bound.rfind(':') + 1)));
}

bool send(zmq::socket_t& socket, const Message& message, std::string_view route,
          const std::shared_ptr<Backlog>& backlog) {
  constexpr size_t kOverhead = 512;
  const Bytes header = message.encode_header();
  const Bytes& payload = message.payload();
  const size_t weight = kOverhead + header.size() + payload.size();
  try {
    return (route.empty() || send_frame(socket, {route.data(), route.size()}, true)) &&
           (payload.empty() || send_frame(socket, to_frame(header), true)) &&
           send_frame(socket, to_frame(payload.empty() ? header : payload, backlog, weight), false);
  } catch (const zmq::error_t& error) {
    if (error.num() != EHOSTUNREACH) throw;
    return false;
  }
}

Message Frames::decode() && {
  expect(!too_many, "a message has more than two frames");
  return Message::decode(header, std::move(payload));
}

std::optional<Frames> receive(zmq::socket_t& socket, bool routed) {
  Frames frames;
  bool more = true;
  for (int place = routed ? 0 : 1; more; ++place) {
    zmq::message_t frame;
    // A message arrives whole, so only its first frame can be missing.
    if (!uninterrupted([&] { return socket.recv(frame, zmq::recv_flags::dontwait); })) {
      return std::nullopt;
    }
    more = frame.more();
    if (place == 0) {
      frames.route = frame.to_string();
    } else if (place <= 2) {
      (place == 1 ? frames.header : frames.payload) = from_frame(std::move(frame));
    } else {
      frames.too_many = true;
    }
  }
  return frames;
}

void poll(std::span<zmq::pollitem_t> items, std::optional<Time> deadline) {
  std::chrono::milliseconds timeout(-1);
  if (deadline) {
    timeout = std::chrono::ceil<std::chrono::milliseconds>(
        std::max(*deadline - Clock::now(), Duration::zero()));
  }
  for (auto& item : items) item.revents = 0;
  if (zmq_poll(items.data(), static_cast<int>(items.size()), timeout.count()) < 0 &&
      zmq_errno() != EINTR) {
    throw zmq::error_t();
  }
}

}  // namespace shardstep
