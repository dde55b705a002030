#pragma once

#include <cstdint>

#include "common/base/half.h"

// What a device's pack and unpack kernels do for one element. The CUDA kernels and the test device
// are both loops around these functions. nvcc reads this file, so it keeps to plain C++17.

namespace shardstep {

/// A run of one tensor's elements, in row-major order, and its place in a flat block.
struct ElementRun {
  static constexpr int kMaxDimensions = 6;
  enum class Cast : uint8_t { kNone, kFloat16, kBFloat16 };

  /// Null packs as zeros.
  void* tensor = nullptr;
  uint64_t first = 0;
  uint32_t count = 0;
  /// In bytes from the start of the flat block.
  uint32_t offset = 0;
  /// What to report if a packed float32 is not finite. 0: do not check.
  uint64_t alarm = 0;
  /// Of an element in the flat block, in bytes.
  uint8_t width = 0;
  /// What the tensor holds, if the flat block holds float32 and the tensor does not.
  Cast cast = Cast::kNone;
  /// 0 for a contiguous tensor.
  uint8_t dimensions = 0;
  int64_t shape[kMaxDimensions] = {};
  int64_t strides[kMaxDimensions] = {};
};

/// Where the run's element `i` is, in elements from the start of the tensor's memory.
SHARDSTEP_SHARED int64_t locate(const ElementRun& run, uint32_t i) {
  auto rest = static_cast<int64_t>(run.first + i);
  if (run.dimensions == 0) return rest;
  int64_t place = 0;
  for (int dimension = run.dimensions - 1; dimension >= 0; --dimension) {
    place += rest % run.shape[dimension] * run.strides[dimension];
    rest /= run.shape[dimension];
  }
  return place;
}

template <typename Word>
SHARDSTEP_SHARED void copy_word(void* to, int64_t to_index, const void* from, int64_t from_index) {
  static_cast<Word*>(to)[to_index] =
      from == nullptr ? Word() : static_cast<const Word*>(from)[from_index];
}

SHARDSTEP_SHARED void copy_element(int width, void* to, int64_t to_index, const void* from,
                                   int64_t from_index) {
  if (width == 4) return copy_word<float>(to, to_index, from, from_index);
  if (width == 1) return copy_word<uint8_t>(to, to_index, from, from_index);
  if (width == 2) return copy_word<uint16_t>(to, to_index, from, from_index);
  const int words = width / 8;
  for (int word = 0; word < words; ++word) {
    copy_word<uint64_t>(to, to_index * words + word, from, from_index * words + word);
  }
}

/// Returns false if the run's alarm is to be raised.
SHARDSTEP_SHARED bool pack_element(const ElementRun& run, uint32_t i, void* flat) {
  void* out = static_cast<char*>(flat) + run.offset;
  if (run.cast == ElementRun::Cast::kNone) {
    copy_element(run.width, out, i, run.tensor, locate(run, i));
  } else {
    const uint16_t narrow = static_cast<const uint16_t*>(run.tensor)[locate(run, i)];
    static_cast<float*>(out)[i] =
        run.cast == ElementRun::Cast::kFloat16 ? widen_float16(narrow) : widen_bfloat16(narrow);
  }
  return run.alarm == 0 || (exponent_carry(static_cast<float*>(out)[i]) & kFloatSign) == 0;
}

SHARDSTEP_SHARED void unpack_element(const ElementRun& run, uint32_t i, const void* flat) {
  const void* in = static_cast<const char*>(flat) + run.offset;
  if (run.cast == ElementRun::Cast::kNone) {
    return copy_element(run.width, run.tensor, locate(run, i), in, i);
  }
  const float wide = static_cast<const float*>(in)[i];
  static_cast<uint16_t*>(run.tensor)[locate(run, i)] =
      run.cast == ElementRun::Cast::kFloat16 ? narrow_float16(wide) : narrow_bfloat16(wide);
}

}  // namespace shardstep
