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

/// `decision` with only the revisions of one shard's chunks.
msg::Decision narrow_to_shard(const msg::Decision& decision, const Placement& placement,
                              uint32_t shard);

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
