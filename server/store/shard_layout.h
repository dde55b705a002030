#pragma once

#include <algorithm>
#include <memory>

#include "common/job/placement.h"
#include "common/memory/bytes.h"

namespace shardstep {

/// Which part of a job a shard has, and where its blocks come from. Copies may go to any thread.
struct ShardLayout {
  std::shared_ptr<const JobSpec> spec;
  std::shared_ptr<const Placement> placement;
  uint32_t shard = 0;
  BytePool pool;
  /// For weights and averages, which go to workers.
  BytePool outbound = pool;

  const std::vector<uint32_t>& chunk_ids() const { return placement->of_shard(shard); }
  /// By Chunk::index_in_shard.
  const Chunk& chunk(size_t index) const { return placement->chunks()[chunk_ids()[index]]; }
  /// Whether its weights go to workers as bfloat16, or as quantised differences.
  bool narrows(const Chunk& chunk) const {
    return (spec->bf16_weights || spec->codec != Codec::None) && !steps_on_workers(*spec) &&
           spec->tensors[chunk.segments[0].tensor].kind == TensorKind::Parameter;
  }
};

/// The piece of `tensor` in a chunk that has one.
inline const Segment& segment_of(const Chunk& chunk, uint32_t tensor) {
  return *std::partition_point(chunk.segments.begin(), chunk.segments.end(),
                               [&](const Segment& segment) { return segment.tensor < tensor; });
}

}  // namespace shardstep
