#pragma once

#include <cstdint>

namespace shardstep {

constexpr uint64_t divide_up(uint64_t value, uint64_t divisor) {
  return (value + divisor - 1) / divisor;
}

constexpr uint64_t round_up(uint64_t value, uint64_t multiple) {
  return divide_up(value, multiple) * multiple;
}

}  // namespace shardstep
