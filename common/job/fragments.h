#pragma once

#include <cstdint>
#include <vector>

#include "common/job/hyperparameters.h"

// What the workers and the coordinator of a job of local steps agree on: which tensors a round
// synchronises, at which step, and by which rule.

namespace shardstep {

/// Per tensor. The trained tensors, in order, are cut into `spec.fragments` runs of like size: each
/// goes where its middle element falls. All others are in the last. Any other job has only one.
std::vector<uint32_t> fragments_of(const JobSpec& spec);

/// The first step after `step` at which a round falls due. The rounds are spread evenly over each
/// period of `spec.local_steps`, and the last fragment's ends it.
uint64_t next_round_due(const JobSpec& spec, uint64_t step);

/// The fragment of the round that falls due at `step`.
uint32_t fragment_due_at(const JobSpec& spec, uint64_t step);

inline Hyperparameters outer_settings(const JobSpec& spec) {
  return {
      .lr = spec.outer_lr, .momentum = spec.outer_momentum, .nesterov = spec.outer_momentum > 0};
}

/// As Commit::group_of: the outer optimizer has every trained tensor, in one group.
std::vector<int32_t> outer_group_of(const JobSpec& spec);

}  // namespace shardstep
