#pragma once

#include <algorithm>
#include <cstdint>
#include <tuple>

#include "common/job/manifest.h"
#include "common/wire/message.h"

// What workers and shards agree on about Reduce messages.

namespace shardstep {

/// Group, sequence and piece.
using PieceKey = std::tuple<uint64_t, uint64_t, uint32_t>;

/// Of a Reduce or a Reduced.
PieceKey key_of(const auto& message) { return {message.group, message.sequence, message.piece}; }

inline bool is_same_call(const msg::Reduce& a, const msg::Reduce& b) {
  return std::tie(a.what, a.members, a.combiner, a.dtype, a.scale, a.bytes) ==
         std::tie(b.what, b.members, b.combiner, b.dtype, b.scale, b.bytes);
}

/// What a piece counts for in a window, from when it is sent until it is answered.
inline uint64_t cost_of(const msg::Reduce& piece) {
  constexpr uint64_t kBookkeeping = 512;
  return kBookkeeping + piece.bytes + piece.what.size() + piece.members.size() * sizeof(uint32_t);
}

/// How much a worker keeps unanswered on one shard.
inline uint64_t reduce_window(const JobSpec& spec) {
  constexpr uint64_t kForAll = uint64_t{256} << 20U;
  constexpr uint64_t kForOne = uint64_t{32} << 20U;
  uint64_t window = std::min(kForAll / spec.world_size, kForOne);
  uint64_t gradients = spec.chunk_bytes;  // One chunk more, for the bookkeeping.
  for (const TensorSpec& tensor : spec.tensors)
    gradients += std::min(element_count(tensor), kForOne) * sizeof(float);
  if (steps_on_workers(spec)) window = std::min(window, gradients);
  return std::max(uint64_t{4} * spec.chunk_bytes, window);
}

/// What a shard accepts. Each group may send one piece beyond the window, or a group that waits for
/// a late rank could hold up the group that the late rank is in.
inline uint64_t reduce_limit(const JobSpec& spec) { return 2 * reduce_window(spec); }

/// For the pieces of a collective that is not of chunks.
inline uint32_t shard_of(const msg::Reduce& piece, const JobSpec& spec) {
  return static_cast<uint32_t>((piece.sequence + piece.piece) % spec.addresses.size());
}

}  // namespace shardstep
