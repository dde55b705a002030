#include "common/wire/quantize_kernels.h"

#include <array>
#include <cmath>
#include <cstring>
#include <limits>

#include "common/base/arithmetic.h"

// Highway compiles the rest of this file once for each target, by including it again.
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "common/wire/quantize_kernels.cc"
#include <hwy/foreach_target.h>  // Must come before highway.h.

#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace shardstep::kernels::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

using Floats = hn::CappedTag<float, 16>;
using Integers = hn::RebindToSigned<Floats>;
using Octets = hn::Rebind<int8_t, Floats>;
using Block = std::array<float, kScaleBlock>;

constexpr size_t kHalf = kScaleBlock / 2;

/// The noise has 14 bits, and stays half of its last bit inside (-0.5, 0.5). So a value that is a
/// multiple of the scale is never moved.
constexpr float kNoiseUnit = 0x1p-14F;
/// Steps of the golden ratio, which spread any run of values evenly over [0, 1).
constexpr Block kDither = [] {
  Block steps{};
  for (uint32_t i = 0; i < kScaleBlock; ++i)
    steps[i] = static_cast<float>(i * 0x9e3779b9U >> 18U) * kNoiseUnit;
  return steps;
}();

/// A whole block's values: `from` itself, or a copy of them in `room` with zeros after it.
HWY_INLINE const float* padded(const float* from, size_t count, Block& room) {
  if (count == kScaleBlock) return from;
  std::fill(std::copy_n(from, count, room.begin()), room.end(), 0);
  return room.data();
}

/// NaN unless all the values are finite.
HWY_INLINE float scale_for(const float* values, float levels) {
  const Floats d;
  auto largest = hn::Zero(d);
  auto zeros = hn::Zero(d);
  for (size_t i = 0; i < kScaleBlock; i += hn::Lanes(d)) {
    const auto value = hn::LoadU(d, values + i);
    largest = hn::Max(largest, hn::Abs(value));
    zeros = hn::Add(zeros, hn::Mul(value, hn::Zero(d)));
  }
  if (hn::GetLane(hn::SumOfLanes(d, zeros)) != 0) return std::numeric_limits<float>::quiet_NaN();
  const float scale = hn::GetLane(hn::MaxOfLanes(d, largest)) / levels;
  return std::isfinite(scale * levels) ? scale : std::nextafter(scale, 0.0F);
}

/// Writes whole numbers from -levels to levels.
HWY_INLINE void round_block(const float* values, float scale, float levels,
                            std::optional<uint64_t> seed, Block& multiples) {
  const Floats d;
  const auto phase =
      hn::Set(d, (static_cast<float>(mix_bits(seed.value_or(0)) >> 50U) + 0.5F) * kNoiseUnit);
  for (size_t i = 0; i < kScaleBlock; i += hn::Lanes(d)) {
    auto exact = hn::Div(hn::LoadU(d, values + i), hn::Set(d, scale));
    if (seed) {
      const auto noise = hn::Add(hn::LoadU(d, &kDither[i]), phase);
      exact = hn::Add(exact, hn::Sub(noise, hn::Add(hn::Floor(noise), hn::Set(d, 0.5F))));
    }
    hn::StoreU(hn::Min(hn::Max(hn::Round(exact), hn::Set(d, -levels)), hn::Set(d, levels)), d,
               &multiples[i]);
  }
}

HWY_INLINE void pack_block(int bits, const Block& multiples, int8_t* out) {
  const Floats d;
  const Integers whole;
  for (size_t i = 0; i < (bits == 8 ? kScaleBlock : kHalf); i += hn::Lanes(d)) {
    auto packed = hn::ConvertTo(whole, hn::LoadU(d, &multiples[i]));
    if (bits == 4) {
      const auto high =
          hn::ConvertTo(whole, hn::Mul(hn::LoadU(d, &multiples[i + kHalf]), hn::Set(d, 16.0F)));
      packed = hn::Or(hn::And(packed, hn::Set(whole, 15)), high);
    }
    hn::StoreU(hn::DemoteTo(Octets(), packed), Octets(), out + i);
  }
}

HWY_INLINE void unpack_block(int bits, const int8_t* in, Block& multiples) {
  const Floats d;
  const Integers whole;
  for (size_t i = 0; i < (bits == 8 ? kScaleBlock : kHalf); i += hn::Lanes(d)) {
    auto value = hn::PromoteTo(whole, hn::LoadU(Octets(), in + i));
    if (bits == 4) {
      hn::StoreU(hn::ConvertTo(d, hn::ShiftRight<4>(value)), d, &multiples[i + kHalf]);
      const auto sign = hn::Set(whole, 8);
      value = hn::Sub(hn::Xor(hn::And(value, hn::Set(whole, 15)), sign), sign);
    }
    hn::StoreU(hn::ConvertTo(d, value), d, &multiples[i]);
  }
}

/// out = base + values * factor, with two roundings. `base` may be null.
HWY_INLINE void add_block(const float* base, const float* values, float factor, float* out) {
  const Floats d;
  for (size_t i = 0; i < kScaleBlock; i += hn::Lanes(d)) {
    const auto product = hn::Mul(hn::LoadU(d, values + i), hn::Set(d, factor));
    hn::StoreU(base == nullptr ? product : hn::Add(hn::LoadU(d, base + i), product), d, out + i);
  }
}

}  // namespace

void quantize(int bits, const QuantizeRun& run, size_t count, std::byte* out) {
  const float levels = bits == 8 ? 127 : 7;
  Block wanted;
  Block other;
  Block multiples;
  std::array<int8_t, kScaleBlock> packed{};
  for (size_t first = 0; first < count; first += kScaleBlock) {
    const size_t size = std::min(kScaleBlock, count - first);
    const float* values = padded(run.values + first, size, wanted);
    if (run.addend != nullptr) {
      add_block(values, padded(run.addend + first, size, other), run.factor, wanted.data());
      values = wanted.data();
    }
    const float scale = scale_for(values, levels);
    if (scale > 0) {
      const auto seed = run.seed ? std::optional(*run.seed + first / kScaleBlock) : std::nullopt;
      round_block(values, scale, levels, seed, multiples);
    } else {
      multiples.fill(0);
    }
    pack_block(bits, multiples, packed.data());
    std::memcpy(out, &scale, sizeof scale);
    std::memcpy(out + sizeof scale, packed.data(), block_bytes(bits, size) - sizeof scale);
    out += block_bytes(bits, size);
    if (run.lost == nullptr) continue;
    // What is not finite has been sent as such, and must not spoil the next step too.
    std::isnan(scale) ? other.fill(0) : add_block(values, multiples.data(), -scale, other.data());
    std::copy_n(other.begin(), size, run.lost + first);
  }
}

void dequantize(int bits, const std::byte* in, const float* base, size_t count, float* out) {
  Block multiples;
  Block room;
  std::array<int8_t, kScaleBlock> packed{};
  for (size_t first = 0; first < count; first += kScaleBlock) {
    const size_t size = std::min(kScaleBlock, count - first);
    float scale = 0;
    std::memcpy(&scale, in, sizeof scale);
    std::memcpy(packed.data(), in + sizeof scale, block_bytes(bits, size) - sizeof scale);
    in += block_bytes(bits, size);
    unpack_block(bits, packed.data(), multiples);
    add_block(base == nullptr ? nullptr : padded(base + first, size, room), multiples.data(), scale,
              size == kScaleBlock ? out + first : room.data());
    if (size < kScaleBlock) std::copy_n(room.begin(), size, out + first);
  }
}

}  // namespace shardstep::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace shardstep::kernels {

HWY_EXPORT(quantize);
HWY_EXPORT(dequantize);

void quantize(int bits, const QuantizeRun& run, size_t count, std::byte* out) {
  HWY_DYNAMIC_DISPATCH(quantize)(bits, run, count, out);
}

void dequantize(int bits, const std::byte* in, const float* base, size_t count, float* out) {
  HWY_DYNAMIC_DISPATCH(dequantize)(bits, in, base, count, out);
}

}  // namespace shardstep::kernels
#endif
