#pragma once

#include <span>

#include "common/job/hyperparameters.h"
#include "common/job/placement.h"
#include "common/wire/message.h"

namespace shardstep {

/// Whether the slot still takes part, and has not joined or closed.
inline bool is_active(const msg::Commit& commit) { return commit.operation < Operation::Join; }

/// These throw ProtocolError, or UsageError for a hyperparameter, unless their input fits the job.
/// Says that two ranks are in different collectives.
std::string different_calls(uint32_t rank, const std::string& call, uint32_t other_rank,
                            const std::string& other_call);
/// These two are for a shard that has so many `chunks`.
void check_contributions(const JobSpec& spec, size_t chunks,
                         std::span<const msg::Contribution> contributions, size_t slots);
void check_decision(const JobSpec& spec, size_t chunks, const msg::Decision& decision);
void check_commit(const JobSpec& spec, const Placement& placement, const msg::Commit& commit);
void check_report(const JobSpec& spec, const msg::Report* report);
void check_groups(const JobSpec& spec, std::span<const int32_t> group_of,
                  std::span<const Hyperparameters> groups);
void check_members(const JobSpec& spec, std::span<const uint32_t> members);
void check_state(const JobSpec& spec, size_t array, const StateIndex* index);

}  // namespace shardstep
