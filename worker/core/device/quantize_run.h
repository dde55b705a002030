#pragma once

#include <cmath>
#include <cstdint>

#include "common/base/half.h"

// What a device's quantise kernel does for one block, with the bits of common/wire/quantize.h for
// Codec::Int8. The CUDA kernel and the test device are both loops around it. nvcc reads this file,
// so it keeps to plain C++17.

namespace shardstep {

/// A segment of a flat block, and its place in the payload. Both places are in bytes.
struct QuantizeRun {
  static constexpr uint32_t kBlock = 128;

  uint32_t count = 0;
  uint32_t offset = 0;
  uint32_t payload_offset = 0;
};

/// As in QuantizeInput, in a device's memory.
struct QuantizeArrays {
  const void* values = nullptr;
  /// Null if nothing is owed.
  const void* owed = nullptr;
  void* lost = nullptr;
  void* payload = nullptr;
};

/// nvcc would fuse a plain product into the sum that follows.
SHARDSTEP_SHARED float rounded_product(float a, float b) {
#ifdef __CUDA_ARCH__
  return __fmul_rn(a, b);
#else
  return a * b;
#endif
}

/// For the block that begins at the run's element `first`.
SHARDSTEP_SHARED void quantize_block(const QuantizeRun& run, uint32_t first,
                                     const QuantizeArrays& arrays) {
  constexpr float kLevels = 127;
  const uint32_t count =
      run.count - first < QuantizeRun::kBlock ? run.count - first : QuantizeRun::kBlock;
  const size_t start = run.offset / sizeof(float) + first;
  const float* values = static_cast<const float*>(arrays.values) + start;
  const auto* owed = static_cast<const float*>(arrays.owed);
  float* lost = static_cast<float*>(arrays.lost) + start;
  float largest = 0;
  uint32_t carries = 0;
  for (uint32_t i = 0; i < count; ++i) {
    lost[i] = values[i] + (owed == nullptr ? 0 : owed[start + i]);
    largest = fmaxf(largest, fabsf(lost[i]));
    carries |= exponent_carry(lost[i]);
  }
  const bool is_finite = (carries & kFloatSign) == 0;
  float scale = largest / kLevels;
  if ((exponent_carry(rounded_product(scale, kLevels)) & kFloatSign) != 0)
    scale = float_of(bits_of(scale) - 1);
  if (!is_finite) scale = float_of(0x7fc00000U);

  auto* out = static_cast<int8_t*>(arrays.payload) + run.payload_offset +
              first / QuantizeRun::kBlock * (sizeof scale + QuantizeRun::kBlock);
  std::memcpy(out, &scale, sizeof scale);
  for (uint32_t i = 0; i < count; ++i) {
    const float multiple = scale > 0 ? fminf(fmaxf(rintf(lost[i] / scale), -kLevels), kLevels) : 0;
    out[sizeof scale + i] = static_cast<int8_t>(multiple);
    lost[i] = is_finite ? lost[i] - rounded_product(multiple, scale) : 0;
  }
}

}  // namespace shardstep
