#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <optional>

// The arithmetic behind quantize.h, dispatched to the best Highway target at run time.

namespace shardstep::kernels {

constexpr size_t kScaleBlock = 128;
static_assert(kScaleBlock % 16 == 0);

/// Of a block of `count` values.
constexpr size_t block_bytes(int bits, size_t count) {
  return sizeof(float) + std::min(count, kScaleBlock * bits / 8);
}

struct QuantizeRun {
  const float* values = nullptr;
  /// Unless it is null, `addend * factor` is added to the values.
  const float* addend = nullptr;
  float factor = 1;
  /// May be null, or `addend`.
  float* lost = nullptr;
  /// For stochastic rounding. It is the first block's, and each further one has the next.
  std::optional<uint64_t> seed;
};

void quantize(int bits, const QuantizeRun& run, size_t count, std::byte* out);
/// `base` may be null.
void dequantize(int bits, const std::byte* in, const float* base, size_t count, float* out);

}  // namespace shardstep::kernels
