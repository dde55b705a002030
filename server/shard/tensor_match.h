#pragma once

#include <optional>
#include <vector>

#include "storage/checkpoint/part.h"

namespace shardstep {

/// For each tensor of a checkpoint, its number in `job`. There is none for a State tensor, or for
/// the second copy of a tied tensor in an imported file. Throws MismatchError unless `job` can go
/// on from the checkpoint.
std::vector<std::optional<uint32_t>> match_tensors(const PartHeader& stored, const JobSpec& job);

/// Values of one dtype as another. Both are the same, or both are floating.
Bytes convert(const Bytes& values, DType from, DType to);

}  // namespace shardstep
