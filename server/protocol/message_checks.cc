#include "server/protocol/message_checks.h"

#include <algorithm>
#include <cmath>
#include <functional>

#include <fmt/format.h>

#include "common/base/text.h"
#include "common/job/host_group.h"
#include "common/job/metrics.h"

namespace shardstep {

void check_groups(const JobSpec& spec, std::span<const int32_t> group_of,
                  std::span<const Hyperparameters> groups) {
  expect(group_of.size() == spec.tensors.size(), "the parameter groups do not fit the job");
  for (const int64_t group : group_of) {
    expect(group < static_cast<int64_t>(groups.size()), "a parameter group does not exist");
  }
  if (steps_on_workers(spec)) return;  // Its settings are only compared and kept.
  for (const Hyperparameters& group : groups) validate(group);
  for (size_t tensor = 0; tensor < group_of.size(); ++tensor) {
    if (group_of[tensor] >= 0) validate_for(spec.tensors[tensor], groups[group_of[tensor]]);
  }
}

void check_report(const JobSpec& spec, const msg::Report* report) {
  expect(report != nullptr, "a worker's report is missing");
  check_groups(spec, report->group_of, report->groups);
  size_t bytes = 0;
  for (const NamedState& state : report->states) {
    expect(state.name.size() <= limits::kNameBytes && is_utf8(state.name), "a state is misnamed");
    bytes += state.name.size() + state.value.size();
  }
  expect(bytes <= limits::kStateBytes / spec.world_size, "a worker's states are too large");
}

void check_members(const JobSpec& spec, std::span<const uint32_t> members) {
  expect(
      std::adjacent_find(members.begin(), members.end(), std::greater_equal<>()) == members.end() &&
          (members.empty() || members.back() < spec.world_size),
      "the members of a collective do not fit the job");
}

std::string different_calls(uint32_t rank, const std::string& call, uint32_t other_rank,
                            const std::string& other_call) {
  const auto [low, high] = std::minmax({std::pair(rank, call), std::pair(other_rank, other_call)});
  return fmt::format(
      "rank {} is in {} where rank {} is in {}. Every rank must make these calls in the same "
      "order.",
      low.first, printable(low.second.substr(0, limits::kNameBytes)), high.first,
      printable(high.second.substr(0, limits::kNameBytes)));
}

void check_state(const JobSpec& spec, size_t array, const StateIndex* index) {
  expect(array < kStateArrays && index != nullptr && index->steps.size() == spec.tensors.size() &&
             index->arrays.size() == spec.tensors.size(),
         "the optimizer state does not fit the job");
}

void check_contributions(const JobSpec& spec, size_t chunks,
                         std::span<const msg::Contribution> contributions, size_t slots) {
  int64_t previous_slot = -1;
  for (const msg::Contribution& contribution : contributions) {
    expect(contribution.slot > previous_slot && contribution.slot < slots &&
               contribution.revisions.size() == chunks &&
               contribution.present.size() == spec.tensors.size(),
           "a decision does not fit the job");
    previous_slot = contribution.slot;
  }
}

void check_decision(const JobSpec& spec, size_t chunks, const msg::Decision& decision) {
  const size_t count = decision.contributions.size();
  const size_t hosts = host_groups(decision.host_sizes, spec.world_size).size();
  expect(decision.operation < Operation::Close, "a decision has an unknown operation");
  expect(count > hosts || (decision.operation == Operation::Join && hosts == 0),
         "a decision has no slot");
  expect(!decision.provisional || (spec.mode == Mode::Elastic && count == spec.world_size &&
                                   decision.operation == Operation::Step && !decision.keep),
         "a decision cannot be provisional");
  expect(hosts == 0 || !is_open(spec), "an open job has no sums on hosts");
  check_contributions(spec, chunks, decision.contributions, spec.world_size + hosts);
  if (decision.operation == Operation::Step) {
    check_groups(spec, decision.group_of, decision.groups);
  } else if (decision.operation == Operation::SetState) {
    check_state(spec, decision.array, decision.index.get());
  }
}

void check_commit(const JobSpec& spec, const Placement& placement, const msg::Commit& commit) {
  expect(commit.operation <= Operation::MAX, "a commit has an unknown operation");
  expect(!is_process_group(spec) &&
             (!steps_on_workers(spec) ||
              (commit.operation != Operation::Average && commit.operation != Operation::SetState)),
         "a commit is for another kind of job");
  check_metrics(commit.metrics);
  expect(commit.batching.size() <= limits::kNameBytes, "a loader's description is too long");
  if (!is_active(commit)) return;
  expect(commit.revisions.size() == placement.chunks().size() &&
             commit.present.size() == spec.tensors.size() &&
             (commit.fates.empty() || commit.fates.size() == spec.tensors.size()) &&
             commit.resized_buffers.size() <= limits::kStateBytes / spec.world_size &&
             commit.non_finite < static_cast<int64_t>(spec.tensors.size()),
         "a commit does not fit the job");
  expect(std::isnormal(static_cast<float>(commit.loss_scale)) && !std::isnan(commit.max_norm) &&
             commit.clip_factor >= 0 && commit.clip_factor <= 1,
         "a commit has an unusable loss scale or max_norm");
  for (size_t tensor = 0; tensor < spec.tensors.size(); ++tensor) {
    if (commit.present[tensor] == 0) continue;
    expect(!steps_on_workers(spec) || commit.operation != Operation::Step ||
               spec.tensors[tensor].kind == TensorKind::Buffer,
           "a gradient came for servers that have no optimizer");
    for (const uint32_t chunk : placement.of_tensor(tensor)) {
      expect(commit.revisions[chunk] != 0, "a commit promises a tensor that was not pushed");
    }
  }
  if (commit.operation == Operation::Step) check_groups(spec, commit.group_of, commit.groups);
  if (commit.operation == Operation::SetState) check_state(spec, commit.array, commit.index.get());
}

}  // namespace shardstep
