#pragma once

#include <map>
#include <set>
#include <vector>

#include "common/job/shard_map.h"

// Which servers have the copies of each shard. Servers are named by their place in the job's list.

namespace shardstep {

/// By shard: the servers that have it.
using Holders = std::vector<std::set<uint32_t>>;

/// By shard, while every server is there. The first of each is the server of the shard's number,
/// and the others are on hosts of their own as far as there are any.
std::vector<std::vector<uint32_t>> home_servers(const std::vector<std::string>& addresses,
                                                uint32_t replicas);

struct CopyPlacement {
  std::vector<ShardCopy> copies;
  /// Some are there only until others have caught up.
  bool is_interim = false;
  /// Some shard has fewer than it should.
  bool is_short = false;
};

/// `room` has the servers that are there, and how many copies each has memory for. Each shard's
/// primary is one of its `holders`, if it has any.
CopyPlacement place_copies(const JobSpec& spec, const std::map<uint32_t, uint64_t>& room,
                           const Holders& holders);

}  // namespace shardstep
