#pragma once

#include <memory>
#include <optional>
#include <string>

#include "common/base/clock.h"

namespace shardstep {

/// Whether the host of an Address needs no lookup.
bool is_numeric_host(const std::string& host);

/// The host's numeric address, IPv4 if it has one. Nothing if it does not resolve. It blocks for as
/// long as the resolver takes, which may be minutes.
std::optional<std::string> resolve(const std::string& host);

/// One resolve(), on a thread of its own. Destroying it does not wait for that thread.
class HostLookup {
 public:
  /// It begins after `delay`. Throws UnavailableError.
  HostLookup(std::string host, Duration delay);

  /// Readable once it is done.
  int fd() const;
  bool is_done() const;
  /// Only once it is done.
  std::optional<std::string> result() const;

 private:
  struct State;
  std::shared_ptr<State> state_;
};

}  // namespace shardstep
