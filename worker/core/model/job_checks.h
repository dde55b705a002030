#pragma once

#include <vector>

#include "worker/core/model/model_adapter.h"
#include "worker/core/settings/settings.h"

// A worker's description of its job, and the checks that a front end's tensors still fit it. The
// core reads and writes by the manifest's sizes, so every view must pass one. All throw UsageError.

namespace shardstep {

JobSpec describe_job(const Settings& settings, bool local_frozen, std::vector<TensorSpec> tensors,
                     OptimizerKind optimizer, const ParameterGroups& groups);

/// Each parameter has a master copy of its own, so of two that share memory one would be lost.
void check_no_overlap(const JobSpec& spec, std::span<const TensorView> values);

void check_value(const TensorSpec& tensor, const TensorView& value, int device);
void check_gradient(const TensorSpec& tensor, const TensorView& gradient, int device);
void check_state(const TensorSpec& tensor, const TensorView& array);

/// A table's entry in the manifest. Throws UsageError for an unknown optimizer or a bad dimension.
TensorSpec describe_table(const std::string& name, int64_t dim, const std::string& optimizer,
                          uint64_t seed, double init_std);

}  // namespace shardstep
