#pragma once

#include <cstdint>
#include <span>

#include "common/base/arithmetic.h"
#include "common/job/manifest.h"

// Tensors that servers keep row by row: see TensorKind::Sparse and TensorKind::Table. A stored row
// is its weights and then each of its optimizer's state arrays, all float32.

namespace shardstep {

inline size_t row_dim(const TensorSpec& tensor) { return tensor.shape.back(); }

/// The floats of a stored row.
inline size_t row_width(const TensorSpec& tensor) {
  switch (tensor.row_optimizer) {
    case OptimizerKind::Adagrad:
      return 2 * row_dim(tensor);
    case OptimizerKind::RowwiseAdagrad:
      return row_dim(tensor) + 1;
    case OptimizerKind::SparseAdam:
      return 3 * row_dim(tensor);
    default:
      return row_dim(tensor);
  }
}

/// Part of the disk format: a checkpoint's part holds exactly the rows of its shard.
inline uint32_t shard_of_row(int64_t id, size_t shards) {
  return static_cast<uint32_t>((mix_bits(static_cast<uint64_t>(id)) >> 32U) * shards >> 32U);
}

/// Stored rows of one tensor, in memory that belongs to someone else.
struct RowSpan {
  uint32_t tensor = 0;
  std::span<const int64_t> ids;
  /// row_width() floats for each id.
  std::span<const float> values;
};

}  // namespace shardstep
