#include "common/wire/combine.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <functional>
#include <type_traits>

#include "common/base/half.h"

namespace shardstep {
namespace {

/// How the elements of one dtype are stored, and what they are combined as.
template <typename T>
struct Plain {
  using Stored = T;
  static T widen(T value) { return value; }
  static T narrow(T value) { return value; }
};

template <auto kWiden, auto kNarrow>
struct Half {
  using Stored = uint16_t;
  static float widen(uint16_t value) { return kWiden(value); }
  static uint16_t narrow(float value) { return kNarrow(value); }
};

template <typename Format, typename Operator>
void fold(std::span<const Bytes> shares, const Bytes& result, float scale, Operator apply) {
  using Stored = typename Format::Stored;
  using Value = decltype(Format::widen(Stored()));
  constexpr size_t kBlockBytes = 4096;
  constexpr size_t kCount = kBlockBytes / sizeof(Stored);
  // Copied in and out, since a payload need not be aligned for its elements.
  std::array<Stored, kCount> block{};
  std::array<Value, kCount> total{};
  const auto value_at = [&](size_t i) {
    Value value = Format::widen(block[i]);
    if constexpr (std::is_floating_point_v<Value>) value *= scale;
    return value;
  };
  for (size_t offset = 0; offset < result.size(); offset += kBlockBytes) {
    const size_t bytes = std::min(kBlockBytes, result.size() - offset);
    const size_t count = bytes / sizeof(Stored);
    std::memcpy(block.data(), shares.front().data() + offset, bytes);
    for (size_t i = 0; i < count; ++i) total[i] = value_at(i);
    for (const Bytes& share : shares.subspan(1)) {
      std::memcpy(block.data(), share.data() + offset, bytes);
      for (size_t i = 0; i < count; ++i)
        total[i] = static_cast<Value>(apply(total[i], value_at(i)));
    }
    for (size_t i = 0; i < count; ++i) block[i] = Format::narrow(total[i]);
    std::memcpy(result.data() + offset, block.data(), bytes);
  }
}

template <typename Format>
void combine_floats(const msg::Reduce& piece, std::span<const Bytes> shares, const Bytes& result) {
  if (piece.combiner == Combiner::Sum) {
    fold<Format>(shares, result, piece.scale, std::plus<>());
  } else if (piece.combiner == Combiner::Product) {
    fold<Format>(shares, result, 1, std::multiplies<>());
  } else {
    const bool is_min = piece.combiner == Combiner::Min;
    fold<Format>(shares, result, 1, [is_min](auto a, auto b) {
      return std::isnan(b) || (is_min ? b < a : b > a) ? b : a;
    });
  }
}

template <typename T>
void combine_integers(Combiner combiner, std::span<const Bytes> shares, const Bytes& result) {
  const auto with = [&](auto apply) { fold<Plain<T>>(shares, result, 1, apply); };
  if (combiner == Combiner::Min) return with([](T a, T b) { return std::min(a, b); });
  if (combiner == Combiner::Max) return with([](T a, T b) { return std::max(a, b); });
  if (combiner == Combiner::Sum) return with(std::plus<uint64_t>());
  if (combiner == Combiner::Product) return with(std::multiplies<uint64_t>());
  if (combiner == Combiner::And) return with(std::bit_and<uint64_t>());
  if (combiner == Combiner::Or) return with(std::bit_or<uint64_t>());
  with(std::bit_xor<uint64_t>());
}

}  // namespace

bool can_combine(Combiner combiner, DType dtype) {
  if (combiner == Combiner::Concatenate) return dtype == DType::UInt8;
  return combiner < Combiner::Concatenate && dtype <= DType::Bool &&
         (dtype > DType::Float64 || combiner <= Combiner::Max);
}

void combine(const msg::Reduce& piece, std::span<const Bytes> shares, const Bytes& result) {
  if (piece.combiner == Combiner::Concatenate) {
    std::byte* end = result.data();
    for (const Bytes& share : shares) end = std::copy_n(share.data(), share.size(), end);
    return;
  }
  const bool is_sum = piece.combiner == Combiner::Sum;
  switch (piece.dtype) {
    case DType::Float32:
      return combine_floats<Plain<float>>(piece, shares, result);
    case DType::Float16:
      return combine_floats<Half<widen_float16, narrow_float16>>(piece, shares, result);
    case DType::BFloat16:
      return combine_floats<Half<widen_bfloat16, narrow_bfloat16>>(piece, shares, result);
    case DType::Float64:
      return combine_floats<Plain<double>>(piece, shares, result);
    case DType::Int64:
      return combine_integers<int64_t>(piece.combiner, shares, result);
    case DType::Int32:
      return combine_integers<int32_t>(piece.combiner, shares, result);
    case DType::Int16:
      return combine_integers<int16_t>(piece.combiner, shares, result);
    case DType::Int8:
      return combine_integers<int8_t>(piece.combiner, shares, result);
    case DType::Bool:  // As in torch, True + True is True.
      return combine_integers<uint8_t>(is_sum ? Combiner::Or : piece.combiner, shares, result);
    default:
      return combine_integers<uint8_t>(piece.combiner, shares, result);
  }
}

}  // namespace shardstep
