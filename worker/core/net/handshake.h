#pragma once

#include <optional>
#include <string>
#include <vector>

#include "common/job/manifest.h"

namespace shardstep {

/// Which server each of a Client's links leads to, which have reached it, and why the others have
/// not. Servers are named by their place in the list.
class Handshake {
 public:
  /// Link i leads to server i, and one more to the first.
  explicit Handshake(size_t servers);

  uint32_t server_of(size_t link) const { return links_[link].server; }
  bool is_welcomed(size_t link) const { return !links_[link].trouble; }
  /// Of a link that is welcomed.
  uint64_t id_of(size_t link) const { return links_[link].id; }

  /// The link is dialled anew.
  void redirect(size_t link, uint32_t server) { links_[link] = {.server = server}; }
  /// `why` completes "the server ...". Unless it `has_failed`, an answer may be on its way.
  void set_trouble(size_t link, std::string why, bool has_failed);
  /// Throws UsageError if two servers of the list are the same.
  void welcome(size_t link, uint64_t server_id, const JobSpec& spec);

  /// "finds no server at ...", while that is so of any link.
  std::optional<std::string> complaint(const JobSpec& spec) const;
  /// For a replicated job, once most servers have answered: the first of those. While it
  /// `is_patient` it waits for any before it that has not failed, so that all workers choose alike.
  std::optional<uint32_t> choose_coordinator(bool is_patient) const;

 private:
  struct Link {
    uint32_t server = 0;
    uint64_t id = 0;
    /// Nothing once it is welcomed.
    std::optional<std::string> trouble = "does not answer";
    bool has_failed = false;
  };

  std::vector<Link> links_;
};

}  // namespace shardstep
