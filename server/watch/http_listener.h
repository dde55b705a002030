#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <list>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "common/address.h"
#include "common/clock.h"
#include "common/posix.h"

namespace shardstep {

/// The sockets of an HTTP server that takes one request, with no body, on each connection.
///
/// One thread does all reading and writing and never blocks, so a slow client holds up no other.
/// cpp-httplib's own loop would give that client a thread, and read headers without end.
class HttpListener {
 public:
  /// Turns the head of a request into a whole response. It runs on one of two threads, may block,
  /// and must not throw.
  using Responder = std::function<std::string(const std::string& head)>;

  /// Throws UnavailableError if it cannot listen at `address`.
  explicit HttpListener(const Address& address);
  /// Drops every connection, and waits for the calls of the responder that are in progress.
  ~HttpListener();

  /// Call it once.
  void serve(Responder responder);

  /// With the port that was chosen, if 0 was asked for.
  const Address& address() const { return address_; }
  bool is_loopback() const { return loopback_; }

 private:
  /// Shared with a responder's thread, under the mutex.
  struct Exchange {
    std::string head;
    std::optional<std::string> response;
  };

  struct Connection {
    enum class Stage { kReading, kAnswering, kWriting, kClosing };

    Descriptor socket;
    Time deadline;
    Stage stage = Stage::kReading;
    /// The request so far, and later the response.
    std::string bytes;
    size_t written = 0;
    std::shared_ptr<Exchange> exchange;
  };

  void move_bytes();
  void answer_requests();
  /// False once the listener is being destroyed.
  bool collect_responses();
  void accept_connections();
  /// False if the connection is finished.
  bool advance(Connection& connection);

  Address address_;
  bool loopback_ = false;
  Descriptor socket_;
  Responder responder_;
  Doorbell doorbell_;

  /// These belong to the thread of move_bytes(). The oldest is first.
  std::list<Connection> connections_;
  Time accept_after_;

  std::mutex mutex_;
  std::condition_variable work_;
  std::deque<std::weak_ptr<Exchange>> queue_;
  bool stopping_ = false;

  std::vector<std::thread> threads_;
};

}  // namespace shardstep
