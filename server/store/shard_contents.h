#pragma once

#include <memory>
#include <vector>

#include "server/optim/chunk_task.h"
#include "storage/checkpoint/part.h"

namespace shardstep {

/// The state of an optimizer that runs on the workers. A shard keeps whichever runs it was given.
struct WorkerOptimizerState {
  std::vector<TensorSpec> tensors;
  /// In rising order. Their tensors count from 0.
  std::vector<Run> runs;
};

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
  /// Null unless the job has had a snapshot.
  std::shared_ptr<const WorkerOptimizerState> worker_state;
};

}  // namespace shardstep
