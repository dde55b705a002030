#pragma once

#include <functional>
#include <map>
#include <memory>
#include <string>

#include "common/net/address.h"

namespace shardstep {

/// What the routes may know of a request. A header that was not sent is empty.
struct HttpRequest {
  std::string method;
  /// Without the query.
  std::string path;
  std::string host;
  std::string authorization;
};

struct HttpResponse {
  unsigned status = 200;
  std::map<std::string, std::string> headers;
  std::string body;
};

/// An HTTP server that takes one request, with no body, on each connection. Its limits are in
/// docs/reference/monitoring.md.
///
/// One thread does all reading and writing and never blocks, so a slow client holds up no other.
class HttpListener {
 public:
  /// It runs on one of two threads, and may block.
  using Responder = std::function<HttpResponse(const HttpRequest&)>;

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
  class Sockets;

  Address address_;
  bool loopback_ = false;
  std::unique_ptr<Sockets> sockets_;
};

}  // namespace shardstep
