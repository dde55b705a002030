#pragma once

#include <map>
#include <memory>

#include "common/job/shard_map.h"
#include "server/store/shard_contents.h"

namespace shardstep {

/// The tasks whose results went to the workers of a fixed job in one round, by
/// Chunk::index_in_shard.
using PublishedTasks = std::map<uint32_t, ChunkTask>;

/// A shard between two rounds, with all that another run needs to go on from there. It shares its
/// blocks with the shard, and so costs next to nothing.
struct Savepoint {
  Position position;
  ShardContents contents{0, 0};
  /// As SyncStore::created().
  bool created = false;
  /// RowStore's.
  uint64_t rows_clock = 0;
  /// How the round before ended, for a worker that has yet to hear. Null if that is not known.
  msg::Done outcome;
  std::shared_ptr<const PublishedTasks> published;
};

}  // namespace shardstep
