#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>

#include "common/net/channel.h"

// What both ends of a pair and the server between them must agree on.

namespace shardstep::relay {

/// Short pieces keep both of a network's hops busy. In shared memory each costs more in waking
/// threads than in copying, so there they are long.
constexpr size_t kPieceBytes = size_t{1} << 20U;
constexpr size_t kSharedPieceBytes = size_t{8} << 20U;
/// An end sends no further piece while those that it has no credit for cost this much.
constexpr uint64_t kWindow = uint64_t{16} << 20U;

/// The payload of a Relay that only gives credit. It is shorter than any piece, and is there for
/// the server to see the message go.
constexpr size_t kFillerBytes = 1;

/// What a Relay with a payload of this size counts as.
constexpr uint64_t cost(size_t bytes) { return bytes + 512; }

/// Pieces come in any size, and a pool is for a few.
inline Bytes take_block(const BytePool& pool, size_t size) {
  return size < kSmallestShmRef ? Bytes::allocate(size)
                                : pool.take(std::bit_ceil(size)).slice(0, size);
}

}  // namespace shardstep::relay
