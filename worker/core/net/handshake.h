#pragma once

#include <optional>
#include <string>
#include <vector>

#include "common/job/manifest.h"

namespace shardstep {

/// Which of a Client's links have reached a server, and why the others have not.
class Handshake {
 public:
  explicit Handshake(size_t links) : troubles_(links, "does not answer") {}

  /// `why` completes "the server ...".
  void set_trouble(size_t link, std::string why) { troubles_[link] = std::move(why); }
  /// Enters the id in `spec`, and returns true if every link has now been welcomed. Throws
  /// UsageError if two shards are the same server.
  bool welcome(size_t link, uint64_t server_id, JobSpec& spec);
  /// "finds no server at ...", while that is so.
  std::optional<std::string> complaint(const JobSpec& spec) const;

 private:
  /// Nothing once the link is welcomed.
  std::vector<std::optional<std::string>> troubles_;
};

}  // namespace shardstep
