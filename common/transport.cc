#include "common/transport.h"

#include <netdb.h>

#include <array>
#include <cerrno>
#include <memory>

#include <fmt/format.h>

namespace shardstep {
namespace {

/// ZeroMQ receives smaller frames into a shared buffer, at any alignment. They are also cheaper
/// to copy than to track.
constexpr size_t kSmallFrame = 8192;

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

zmq::message_t to_frame(const Bytes& bytes) {
  if (bytes.size() < kSmallFrame) return {bytes.data(), bytes.size()};
  // The share lasts until ZeroMQ's free callback, which may run on any thread.
  auto share = std::make_unique<Bytes>(bytes);
  zmq::message_t frame(
      bytes.data(), bytes.size(), [](void*, void* hint) { delete static_cast<Bytes*>(hint); },
      share.get());
  static_cast<void>(share.release());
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

std::optional<std::string> resolve(const std::string& host) {
  for (const int family : {AF_INET, AF_INET6}) {
    const addrinfo hints{.ai_family = family, .ai_socktype = SOCK_STREAM};
    addrinfo* found = nullptr;
    if (getaddrinfo(host.c_str(), nullptr, &hints, &found) != 0) continue;
    std::array<char, NI_MAXHOST> numeric{};
    const int failed = getnameinfo(found->ai_addr, found->ai_addrlen, numeric.data(),
                                   numeric.size(), nullptr, 0, NI_NUMERICHOST);
    freeaddrinfo(found);
    if (failed == 0) return numeric.data();
  }
  return std::nullopt;
}

zmq::socket_t make_dealer(zmq::context_t& context) {
  return make_socket(context, zmq::socket_type::dealer);
}

void dial(zmq::socket_t& socket, const Address& address) {
  // With IPv6 on, ZeroMQ prefers a name's IPv6 address, and listen() prefers its IPv4 one.
  socket.set(zmq::sockopt::ipv6, is_numeric_ipv6(resolve(address.host).value_or("")));
  try {
    // By name, so that every new attempt looks it up again.
    uninterrupted([&] { socket.connect("tcp://" + address.str()); });
  } catch (const zmq::error_t& error) {
    throw UnavailableError(fmt::format("cannot connect to {}: {}.", address.str(), error.what()));
  }
}

zmq::socket_t listen(zmq::context_t& context, Address& address) {
  const auto fail = [&](std::string_view why) {
    return UnavailableError(fmt::format("cannot listen on {}: {}", address.str(), why));
  };
  const auto numeric = resolve(address.host);
  if (!numeric) throw fail("the host name does not resolve.");

  zmq::socket_t socket = make_socket(context, zmq::socket_type::router);
  socket.set(zmq::sockopt::router_mandatory, true);
  socket.set(zmq::sockopt::backlog, 4096);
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
  return socket;
}

bool send(zmq::socket_t& socket, const Message& message, std::string_view route) {
  const bool has_payload = !message.payload().empty();
  try {
    return (route.empty() || send_frame(socket, {route.data(), route.size()}, true)) &&
           send_frame(socket, to_frame(message.encode_header()), has_payload) &&
           (!has_payload || send_frame(socket, to_frame(message.payload()), false));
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
