#pragma once

#include <vector>

#include "server/optim/chunk_task.h"

namespace shardstep {

/// One version of a shard's weights and optimizer state. A copy shares the blocks, which never
/// change, so it is a snapshot that costs next to nothing.
struct ShardContents {
  ShardContents(size_t chunks, size_t tensors)
      : values(chunks),
        index{.steps = std::vector<uint64_t>(tensors), .arrays = std::vector<uint8_t>(tensors)} {}

  /// By Chunk::index_in_shard.
  std::vector<ChunkValues> values;
  /// Covers the tensors of all shards.
  StateIndex index;
};

}  // namespace shardstep
