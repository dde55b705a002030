#pragma once

#include <span>

namespace shardstep {

/// Copies, and returns whether every value is finite, in one pass over the memory.
bool copy_checking(const float* from, std::span<float> to);

}  // namespace shardstep
