#pragma once

#include <algorithm>
#include <string>
#include <tuple>

#include "common/base/expect.h"
#include "common/job/manifest.h"

namespace shardstep {

using JobRecord = wire::JobRecordT;
using Position = wire::PositionT;
using ShardCopy = wire::ShardCopyT;
/// That of a job without replicas is empty: each shard is on the server of its number.
using ShardMap = wire::ShardMapT;

/// Later ones are greater.
inline auto order_of(const Position& position) {
  return std::tuple(position.term, position.round, position.version);
}

/// Null for a job without replicas.
inline const ShardCopy* primary_of(const ShardMap& map, uint32_t shard) {
  const auto found = std::find_if(map.copies.begin(), map.copies.end(), [&](const ShardCopy& copy) {
    return copy.shard == shard && copy.is_primary;
  });
  return found == map.copies.end() ? nullptr : &*found;
}

/// The place in the server list of the server that workers ask for `shard`.
inline uint32_t server_of(const ShardMap& map, uint32_t shard) {
  const ShardCopy* primary = primary_of(map, shard);
  return primary == nullptr ? shard : primary->server;
}

/// Throws ProtocolError unless every shard has one primary, and no server two copies of one shard.
void check_map(const JobSpec& spec, const ShardMap* map);

}  // namespace shardstep
