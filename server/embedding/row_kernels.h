#pragma once

#include <cstddef>
#include <cstdint>

#include "server/embedding/row_rule.h"

// The arithmetic on one row, dispatched to the best Highway target at run time. Every target gives
// the same bits.

namespace shardstep::row_kernels {

/// Updates a stored row with `dim` gradients.
void step(const RowRule& rule, const float* gradient, float* row, size_t dim);

/// Normal noise in which each value depends only on the seed, the id and its column. Part of the
/// disk format: a checkpoint leaves out the rows that were never written.
void noise(uint64_t seed, int64_t id, float deviation, float* out, size_t dim);

}  // namespace shardstep::row_kernels
