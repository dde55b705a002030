#pragma once

#include <optional>
#include <set>
#include <string>
#include <vector>

#include "common/job/shard_map.h"
#include "storage/checkpoint/job_folder.h"

namespace shardstep {

/// What the servers of a replicated job have agreed on for a run. It is empty for any other job.
struct Assignment {
  ShardMap map;
  /// Where the run begins, if every shard has that in memory.
  std::optional<Position> position;
  /// Whose that position is, if the run is for them to continue. Else 0.
  uint64_t lineage = 0;
  /// Newest first.
  std::vector<CheckpointName> checkpoints;
  /// The shards of which a second server has the newest checkpoint's part.
  std::set<uint32_t> spared;
  /// Once its backups have caught up, another map will be better.
  bool is_interim = false;
  /// Why some copies are not in the map. Empty if all are.
  std::string shortfall;
};

}  // namespace shardstep
