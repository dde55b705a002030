#pragma once

#include <span>
#include <vector>

#include "common/job/hyperparameters.h"
#include "common/job/placement.h"
#include "common/wire/message.h"

// From the commits of a round to the one verdict that every shard follows.

namespace shardstep {

/// Decides a round from one checked commit per slot. The contributions list the revisions of all
/// chunks. Throws MismatchError if the slots disagree.
msg::Decision decide(const JobSpec& spec, const Placement& placement,
                     std::span<const msg::Commit> commits);

/// Only the first slot that is added gives the buffers, and none gives gradients to a skipped step.
msg::Contribution& add_contribution(const Placement& placement, uint32_t slot,
                                    const msg::Commit& commit, msg::Decision& decision);

/// Has the hosts' sums take the place of their ranks' gradients in `decision`.
void use_host_sums(const Placement& placement, std::span<const uint32_t> host_sizes,
                   std::span<const msg::Commit> commits, msg::Decision& decision);

/// The contributions but for the sums of hosts.
inline std::span<const msg::Contribution> of_slots(const msg::Decision& decision) {
  return std::span(decision.contributions)
      .first(decision.contributions.size() - decision.host_sizes.size());
}

/// With only the revisions of one shard's chunks.
msg::Contribution narrow_to_shard(const msg::Contribution& whole, const Placement& placement,
                                  uint32_t shard);
/// The same for all, by shard.
std::vector<std::vector<msg::Contribution>> split_by_shard(std::span<const msg::Contribution> all,
                                                           const Placement& placement,
                                                           uint32_t shards);

/// Decision::slot_scale for a step of a synchronous job, which is known before any commit.
inline float slot_scale_of(const JobSpec& spec) {
  return static_cast<float>(1.0 / spec.world_size);
}

/// The settings with which a step updates `tensor`. Null if it does not.
const Hyperparameters* settings_for(const msg::Decision& decision, size_t tensor);
/// Enters a step in `index`.
void count_updates(const JobSpec& spec, const msg::Decision& decision, StateIndex& index);

/// Whether such a round changes what the shards hold. A step that is skipped still counts.
inline bool makes_version(Operation operation) {
  return operation == Operation::Step || operation == Operation::SetWeights ||
         operation == Operation::SetState;
}

/// The call that makes a worker commit `operation`, as "step()".
const char* call_name(Operation operation);

}  // namespace shardstep
