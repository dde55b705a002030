#include "worker/core/net/handshake.h"

#include <algorithm>

#include <fmt/format.h>

namespace shardstep {

Handshake::Handshake(size_t servers) : links_(servers + 1) {
  for (uint32_t server = 0; server < servers; ++server) links_[server].server = server;
}

void Handshake::set_trouble(size_t link, std::string why, bool has_failed) {
  links_[link].trouble = std::move(why);
  links_[link].has_failed = has_failed;
}

void Handshake::welcome(size_t link, uint64_t server_id, const JobSpec& spec) {
  const uint32_t server = server_of(link);
  links_[link] = {server, server_id, std::nullopt};
  for (const Link& other : links_) {
    if (other.server == server || other.trouble || other.id != server_id) continue;
    throw UsageError(fmt::format(
        "{} and {} are the same server, or one's data folder is a copy of the other's. List each "
        "server once.",
        spec.addresses[std::min(server, other.server)],
        spec.addresses[std::max(server, other.server)]));
  }
}

std::optional<std::string> Handshake::complaint(const JobSpec& spec) const {
  for (const Link& link : links_) {
    if (link.trouble)
      return fmt::format("finds no server at {}, which {}", spec.addresses[link.server],
                         *link.trouble);
  }
  return std::nullopt;
}

std::optional<uint32_t> Handshake::choose_coordinator(bool is_patient) const {
  const size_t servers = links_.size() - 1;
  size_t reached = 0;
  for (size_t link = 0; link < servers; ++link) reached += is_welcomed(link) ? 1 : 0;
  if (2 * reached <= servers) return std::nullopt;
  uint32_t first = 0;
  for (; !is_welcomed(first); ++first) {
    if (is_patient && !links_[first].has_failed) return std::nullopt;
  }
  return first;
}

}  // namespace shardstep
