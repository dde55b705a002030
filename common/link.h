#pragma once

#include <optional>

#include "common/transport.h"

namespace shardstep {

/// How a server's ZAP handler turns a connection away.
constexpr int kStatusDenied = 400;
constexpr int kStatusFull = 500;

/// The socket on which ZeroMQ tells what becomes of another socket's connections.
class Monitor {
 public:
  struct Event {
    /// One of ZMQ_EVENT_*.
    uint16_t kind = 0;
    /// For a new connection, its descriptor.
    int32_t value = 0;
  };

  /// `watched` must outlive it.
  Monitor(zmq::context_t& context, zmq::socket_t& watched, int events);
  Monitor(const Monitor&) = delete;
  Monitor& operator=(const Monitor&) = delete;
  ~Monitor();

  zmq::pollitem_t poll_item() { return {events_.handle(), 0, ZMQ_POLLIN}; }
  std::optional<Event> next();

 private:
  zmq::socket_t& watched_;
  zmq::socket_t events_;
};

/// A connection that keeps trying to reach a server, with news of how that goes.
class Link {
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
  Link(zmq::context_t& context, Address address, const Access& access);

  zmq::socket_t& socket() { return socket_; }
  zmq::pollitem_t message_item() { return {socket_.handle(), 0, ZMQ_POLLIN}; }
  zmq::pollitem_t news_item() { return monitor_.poll_item(); }
  std::optional<News> next_news();
  /// The error, if `news` means that the server will not have this process. To find out it may
  /// ask the server what kind of secret it wants, which blocks for up to a second.
  std::optional<Error> refusal(News news);

 private:
  Address address_;
  std::string_view secret_kind_;
  int failed_handshakes_ = 0;
  zmq::socket_t socket_;
  Monitor monitor_;
  bool was_connected_ = false;
  bool was_refused_ = false;
};

/// For bad news before the server has answered. It completes "the server ...".
const char* describe(Link::News news);

}  // namespace shardstep
