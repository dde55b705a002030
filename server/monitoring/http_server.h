#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "common/net/address.h"
#include "server/protocol/status.h"

namespace shardstep {

/// Serves the probes, the reports and the page, as docs/reference/monitoring.md describes. It has
/// three threads of its own, so make it after any SignalQueue.
class HttpServer {
 public:
  struct Options {
    /// Port 0 picks one.
    Address address;
    /// What a client needs in order to read the reports. Without it they are open, unless locked.
    std::optional<std::string> token;
    /// The cluster has keys and there is no token, so the reports are refused to everyone.
    bool locked = false;
  };

  /// Called on the server's threads, two at once at most. It gives nothing if the main loop did not
  /// answer in time.
  using Source = std::function<std::optional<ServerStatus>(bool with_timeline)>;

  /// Throws UnavailableError if it cannot listen at the address.
  HttpServer(Options options, Source source);
  /// Waits for no client, but does wait for the calls of the source that are in progress.
  ~HttpServer();

  /// With the port that it listens on.
  const Address& address() const;

 private:
  class Routes;
  std::unique_ptr<Routes> routes_;
};

}  // namespace shardstep
