#include "worker/core/net/handshake.h"

#include <algorithm>

#include <fmt/format.h>

#include "shardstep/error.h"

namespace shardstep {

bool Handshake::welcome(size_t link, uint64_t server_id, JobSpec& spec) {
  troubles_[link].reset();
  const size_t shards = spec.addresses.size();
  for (size_t other = 0; other < shards && link < shards; ++other) {
    if (other == link || troubles_[other] || spec.server_ids[other] != server_id) continue;
    throw UsageError(fmt::format(
        "{} and {} are the same server, or one's data folder is a copy of the other's. List each "
        "server once.",
        spec.addresses[std::min(link, other)], spec.addresses[std::max(link, other)]));
  }
  if (link < shards) spec.server_ids[link] = server_id;
  return !complaint(spec);
}

std::optional<std::string> Handshake::complaint(const JobSpec& spec) const {
  for (size_t link = 0; link < troubles_.size(); ++link) {
    if (const auto& trouble = troubles_[link]) {
      return fmt::format("finds no server at {}, which {}",
                         spec.addresses[link % spec.addresses.size()], *trouble);
    }
  }
  return std::nullopt;
}

}  // namespace shardstep
