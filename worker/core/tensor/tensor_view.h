#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "common/job/manifest.h"

namespace shardstep {

/// All that the core knows of a front end's tensor. Whatever its strides, its elements are
/// numbered in row-major order, which is the order on the wire.
struct TensorView {
  /// Keeps the memory alive, and may be released on any thread. Null for "no tensor". Views of one
  /// storage have the same get().
  std::shared_ptr<void> owner;
  void* data = nullptr;
  DType dtype = DType::Float32;
  uint64_t elements = 0;
  /// torch's count of in-place edits.
  int64_t version = 0;
  /// Both are empty for a contiguous tensor. Strides are in elements.
  std::vector<int64_t> shape;
  std::vector<int64_t> strides;
  /// The CUDA device that has the memory, or -1 for the host.
  int device = -1;
  /// The stream on which the program works with it. On a device, work may still be queued there.
  void* stream = nullptr;

  explicit operator bool() const { return owner != nullptr; }
  bool contiguous() const { return strides.empty(); }
};

// The functions below are for tensors on the host.

/// Copies elements out of or into a tensor. `flat_dtype` is the tensor's own, or float32 for a
/// 16-bit floating tensor.
void read_elements(const TensorView& from, uint64_t first, size_t count, DType flat_dtype,
                   void* flat);
void write_elements(const TensorView& to, uint64_t first, size_t count, DType flat_dtype,
                    const void* flat);

/// A hash of every element that does not depend on the strides.
uint64_t hash_all(const TensorView& tensor);
/// A hash of a few elements, which `salt` picks: nearly free, and changed by most edits.
uint64_t hash_sample(const TensorView& tensor, uint64_t salt);

bool all_zero(const TensorView& tensor);
bool all_finite(std::span<const float> values);

}  // namespace shardstep
