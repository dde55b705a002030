#pragma once

#include <cstdint>
#include <cstring>

// For a function that the host and the CUDA kernels share.
#ifdef __CUDACC__
#define SHARDSTEP_SHARED __host__ __device__ inline
#else
#define SHARDSTEP_SHARED inline
#endif

// Conversions between float32 and the two 16-bit formats. Narrowing rounds to nearest, ties to
// even, as torch does.

namespace shardstep {

SHARDSTEP_SHARED uint32_t bits_of(float value) {
  uint32_t bits = 0;
  std::memcpy(&bits, &value, sizeof bits);
  return bits;
}

SHARDSTEP_SHARED float float_of(uint32_t bits) {
  float value = 0;
  std::memcpy(&value, &bits, sizeof value);
  return value;
}

constexpr uint32_t kFloatSign = 0x80000000U;
constexpr uint32_t kFloatInfinity = 0x7f800000U;

/// Has kFloatSign set unless `value` is finite: one more than a full exponent carries into it.
SHARDSTEP_SHARED uint32_t exponent_carry(float value) {
  return (bits_of(value) & kFloatInfinity) + (1U << 23U);
}

SHARDSTEP_SHARED float widen_bfloat16(uint16_t value) { return float_of(uint32_t{value} << 16U); }

SHARDSTEP_SHARED uint16_t narrow_bfloat16(float value) {
  const uint32_t bits = bits_of(value);
  const uint32_t rounded = (bits + 0x7fffU + (bits >> 16U & 1U)) >> 16U;
  return static_cast<uint16_t>((bits & ~kFloatSign) > kFloatInfinity ? 0x7fc0U : rounded);
}

/// The difference between the exponent biases of float32 and float16, in a float32's place.
constexpr uint32_t kRebias = (127U - 15U) << 23U;

SHARDSTEP_SHARED float widen_float16(uint16_t value) {
  const uint32_t magnitude = value & 0x7fffU;
  const uint32_t subnormal = bits_of(static_cast<float>(magnitude) * 0x1p-24F);
  const uint32_t normal = (magnitude << 13U) + kRebias;
  const uint32_t special = (magnitude << 13U) | kFloatInfinity;
  const uint32_t widened = magnitude < 0x400U ? subnormal : magnitude < 0x7c00U ? normal : special;
  return float_of(widened | (value & 0x8000U) << 16U);
}

SHARDSTEP_SHARED uint16_t narrow_float16(float value) {
  const uint32_t magnitude = bits_of(value) & ~kFloatSign;
  // Beside 0.5 a float32 has float16's smallest step, so the addition does the rounding.
  const uint32_t subnormal = bits_of(float_of(magnitude) + 0.5F) - bits_of(0.5F);
  const uint32_t normal = (magnitude - kRebias + 0xfffU + (magnitude >> 13U & 1U)) >> 13U;
  const uint32_t special = magnitude > kFloatInfinity ? 0x7e00U : 0x7c00U;
  const uint32_t narrowed = magnitude < bits_of(0x1p-14F)  ? subnormal
                            : magnitude < bits_of(0x1p16F) ? normal
                                                           : special;
  return static_cast<uint16_t>(narrowed | (bits_of(value) & kFloatSign) >> 16U);
}

}  // namespace shardstep
