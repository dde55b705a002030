#include "common/job/shard_map.h"

#include <set>

namespace shardstep {

void check_map(const JobSpec& spec, const ShardMap* map) {
  const size_t count = spec.addresses.size();
  expect(map != nullptr && map->coordinator < count, "a shard map does not fit the job");
  std::set<std::pair<uint32_t, uint32_t>> places;
  std::set<uint32_t> served;
  for (const ShardCopy& copy : map->copies) {
    expect(copy.shard < count && copy.server < count &&
               places.emplace(copy.shard, copy.server).second &&
               (!copy.is_primary || served.insert(copy.shard).second),
           "a shard map has a copy twice, or one that does not exist");
  }
  expect(served.size() == count, "a shard map leaves a shard out");
}

}  // namespace shardstep
