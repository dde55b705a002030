#include "common/wire/bf16_payload.h"

#include "common/base/half.h"

namespace shardstep {
namespace {

uint16_t narrow_finite(float value) {
  const uint16_t narrow = narrow_bfloat16(value);
  const uint32_t overflowed = exponent_carry(widen_bfloat16(narrow)) & ~exponent_carry(value);
  return static_cast<uint16_t>(narrow - (overflowed >> 31U));
}

}  // namespace

Bytes to_bf16(const Bytes& values, const BytePool& pool) {
  const size_t count = values.size() / sizeof(float);
  Bytes narrow = pool.take(count * sizeof(uint16_t));
  const auto* in = values.at<float>();
  auto* out = narrow.at<uint16_t>();
  for (size_t i = 0; i < count; ++i) out[i] = narrow_finite(in[i]);
  return narrow;
}

Bytes to_bf16(const Bytes& values, const Bytes& error, const Bytes& new_error,
              const BytePool& pool) {
  const size_t count = values.size() / sizeof(float);
  Bytes narrow = pool.take(count * sizeof(uint16_t));
  const auto* in = values.at<float>();
  const auto* owed = error.at<float>();
  auto* lost = new_error.at<float>();
  auto* out = narrow.at<uint16_t>();
  for (size_t i = 0; i < count; ++i) {
    const float wanted = in[i] + (error.empty() ? 0 : owed[i]);
    out[i] = narrow_finite(wanted);
    lost[i] = wanted - widen_bfloat16(out[i]);
  }
  return narrow;
}

Bytes from_bf16(const Bytes& narrow, const BytePool& pool) {
  const size_t count = narrow.size() / sizeof(uint16_t);
  Bytes values = pool.take(count * sizeof(float));
  const auto* in = narrow.at<uint16_t>();
  auto* out = values.at<float>();
  for (size_t i = 0; i < count; ++i) out[i] = widen_bfloat16(in[i]);
  return values;
}

}  // namespace shardstep
