#pragma once

#include <string>

#include "common/job/manifest.h"

namespace shardstep {

/// A table's entry in the manifest. Throws UsageError for an unknown optimizer or a bad dimension.
TensorSpec describe_table(const std::string& name, int64_t dim, const std::string& optimizer,
                          uint64_t seed, double init_std);

}  // namespace shardstep
