#pragma once

#include <vector>

#include "worker/core/model/model_adapter.h"
#include "worker/core/net/lookups.h"
#include "worker/core/packing/chunk_packer.h"

// From a worker's tensors to the messages that carry rows.

namespace shardstep {

/// Adds up the gradients of each row, in the order given, and appends the sums to `out`. Returns
/// false if one is not finite. Throws UsageError if they do not fit the tensor.
bool pack_row_gradients(const JobSpec& spec, uint32_t tensor,
                        std::span<const RowGradient> gradients, OutgoingRows& out);

/// Appends every row of `values`, which has the shape of the Sparse tensor.
void pack_all_rows(const JobSpec& spec, uint32_t tensor, const TensorView& values,
                   ChunkPacker& packer, OutgoingRows& out);

}  // namespace shardstep
