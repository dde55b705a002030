#pragma once

#include <cstddef>
#include <span>

// Copies of gradients and weights. A long one goes past the cache: what it writes is not read again
// soon, and the CPU then need not first read what it overwrites.

namespace shardstep {

void copy_bulk(const void* from, void* to, size_t bytes);

/// Also returns whether every value is finite, in the same pass over the memory.
bool copy_checking(const float* from, std::span<float> to);

}  // namespace shardstep
