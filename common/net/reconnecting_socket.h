#pragma once

#include <optional>
#include <vector>

#include "common/net/host_lookup.h"
#include "common/net/transport.h"

namespace shardstep {

/// How a server's ZAP handler turns a connection away.
constexpr int kStatusDenied = 400;
constexpr int kStatusFull = 500;

/// The socket on which ZeroMQ tells what becomes of another socket's connections.
class SocketMonitor {
 public:
  struct Event {
    /// One of ZMQ_EVENT_*.
    uint16_t kind = 0;
    /// For a new connection, its descriptor.
    int32_t value = 0;
  };

  /// `watched` must outlive it.
  SocketMonitor(zmq::context_t& context, zmq::socket_t& watched, int events);
  SocketMonitor(const SocketMonitor&) = delete;
  SocketMonitor& operator=(const SocketMonitor&) = delete;
  ~SocketMonitor();

  zmq::pollitem_t poll_item() { return {events_.handle(), 0, ZMQ_POLLIN}; }
  std::optional<Event> next();

 private:
  zmq::socket_t& watched_;
  zmq::socket_t events_;
};

/// A connection that keeps trying to reach a server, with news of how that goes. A host name is
/// looked up in the background, and again after every failed attempt, since a server may come back
/// at another address.
class ReconnectingSocket {
 public:
  enum class News {
    kConnected,
    kBroken,
    /// These two are attempts that failed before there ever was a connection.
    kRefused,
    kUnknownHost,
    /// The server has turned down the token or the key.
    kDenied,
    /// It is at its --max-connections.
    kFull,
    /// The handshake broke off. kBroken follows this, as it does the two before.
    kNoHandshake,
  };

  /// Throws UnavailableError.
  ReconnectingSocket(zmq::context_t& context, Address address, const Access& access);

  /// For receiving.
  zmq::socket_t& socket() { return socket_; }
  /// Queues `message`, also before there is a connection. Returns false if ZeroMQ has given up.
  bool send(Message message);

  static constexpr size_t kPollItems = 3;
  /// They change, so add them anew for each poll.
  void add_poll_items(std::vector<zmq::pollitem_t>& items);
  /// `items` begin with this link's, as polled.
  static bool has_messages(std::span<const zmq::pollitem_t> items) { return items[0].revents != 0; }
  static bool has_news(std::span<const zmq::pollitem_t> items) {
    return items[1].revents != 0 || items[2].revents != 0;
  }
  /// Call it until it has no more whenever has_news(). Throws UnavailableError.
  std::optional<News> next_news();

  /// The numeric address that is being dialled. Its host is empty until the name has resolved.
  const Address& endpoint() const { return endpoint_; }
  /// The error, if `news` means that the server will not have this process. To find out it may
  /// ask the server what kind of secret it wants, which blocks for up to a second.
  std::optional<Error> refusal(News news);

 private:
  /// Dials what a finished lookup has found.
  std::optional<News> use_lookup();

  Address address_;
  Address endpoint_;
  std::optional<HostLookup> lookup_;
  /// Messages wait here while a change of endpoint could still drop them.
  std::vector<Message> unsent_;
  std::string_view secret_kind_;
  int failed_handshakes_ = 0;
  zmq::socket_t socket_;
  SocketMonitor monitor_;
  bool was_connected_ = false;
  bool is_connected_ = false;
};

/// Completes "the server ...", while a ReconnectingSocket has no endpoint and no news.
constexpr const char* kLookupIsPending = "has a host name whose lookup (DNS) has not returned";

/// For bad news before the server has answered. It completes "the server ...".
const char* describe(ReconnectingSocket::News news);

}  // namespace shardstep
