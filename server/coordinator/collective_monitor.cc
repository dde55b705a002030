#include "server/coordinator/collective_monitor.h"

#include <algorithm>
#include <numeric>

#include <fmt/format.h>

#include "server/protocol/decision.h"
#include "server/protocol/message_checks.h"

namespace shardstep {
namespace {

Duration age_of(const msg::CollectiveCall& call) { return std::chrono::milliseconds(call.age_ms); }

std::string name_of(const msg::CollectiveCall& call) {
  return printable(call.what.substr(0, limits::kNameBytes));
}

}  // namespace

void CollectiveMonitor::on_activity(uint32_t rank, const msg::CollectiveActivity& activity,
                                    uint64_t round) {
  for (const msg::CollectiveCall& call : activity.unfinished)
    check_members(context_.spec, call.members);
  activities_[rank] = activity;
  if (activity.calls > calls_ && is_process_group(context_.spec))
    context_.stats.on_step(calls_, false, context_.out.now(), activity.calls - calls_);
  calls_ = std::max(calls_, activity.calls);
  if (activity.round == round) check_for_skipped_calls(rank, activity);

  for (const msg::CollectiveCall& call : activity.unfinished) {
    if (!context_.host_sizes.empty()) check_for_other_calls(rank, call);
    if (!call.overdue) continue;
    const std::string text = fmt::format("a collective has timed out after {}: {}.",
                                         format_duration(age_of(call)), describe(rank, call));
    const std::vector<uint32_t> late = late_for(call);
    const bool is_elsewhere = !late.empty() && present_call_of(late.front()) != nullptr;
    return is_elsewhere ? context_.fail_with<MismatchError>(text)
                        : context_.fail_with<UnavailableError>(text);
  }
}

void CollectiveMonitor::check_for_skipped_calls(uint32_t rank,
                                                const msg::CollectiveActivity& activity) {
  for (const auto& [other, commit] : commits_) {
    if (activity.unfinished.empty()) return;
    if (!is_active(commit) || commit.pieces >= activity.pieces) continue;
    return context_.fail_with<MismatchError>(fmt::format(
        "rank {} is in {} where rank {} called {}. Every rank must make these calls in the same "
        "order. Run a backward that only some ranks make inside optimizer.no_sync().",
        rank, name_of(activity.unfinished.front()), other, call_name(commit.operation)));
  }
}

// A piece that waits for the rest of its host never reaches the shard that would have noticed.
void CollectiveMonitor::check_for_other_calls(uint32_t rank, const msg::CollectiveCall& call) {
  if (age_of(call) < heartbeat_interval(context_.spec)) return;
  for (const auto& [other, activity] : activities_) {
    for (const msg::CollectiveCall& its : activity.unfinished) {
      if (its.group == call.group && its.sequence == call.sequence && its.what != call.what)
        return context_.fail_with<MismatchError>(different_calls(rank, call.what, other, its.what));
    }
  }
}

std::vector<uint32_t> CollectiveMonitor::late_for(const msg::CollectiveCall& call) const {
  std::vector<uint32_t> late = call.members;
  if (late.empty()) {
    late.resize(context_.spec.world_size);
    std::iota(late.begin(), late.end(), 0);
  }
  const auto is_as_far = [&](const msg::CollectiveCall& other) {
    return other.group == call.group && other.sequence >= call.sequence;
  };
  std::erase_if(late, [&](uint32_t rank) {
    if (const auto commit = commits_.find(rank); commit != commits_.end())
      return !is_active(commit->second);
    const auto found = activities_.find(rank);
    if (found == activities_.end()) return false;
    const msg::CollectiveActivity& its = found->second;
    return (its.last && is_as_far(*its.last)) ||
           std::any_of(its.unfinished.begin(), its.unfinished.end(), is_as_far);
  });
  return late;
}

const msg::CollectiveCall* CollectiveMonitor::present_call_of(uint32_t rank) const {
  const auto found = activities_.find(rank);
  const bool has_one = found != activities_.end() && !found->second.unfinished.empty();
  return has_one ? &found->second.unfinished.front() : nullptr;
}

std::string CollectiveMonitor::describe(uint32_t rank, const msg::CollectiveCall& call) const {
  const std::vector<uint32_t> late = late_for(call);
  if (late.empty()) return fmt::format("the data of {} is still on its way", name_of(call));
  std::string doing = "is alive, and has made no collective yet";
  if (const msg::CollectiveCall* other = present_call_of(late.front())) {
    doing = "is in " + name_of(*other);
  } else if (const auto its = activities_.find(late.front());
             its != activities_.end() && its->second.last) {
    doing = "is alive, and its last collective was " + name_of(*its->second.last);
  }
  return fmt::format("rank {} is in {}, which {} {} not reached; rank {} {}", rank, name_of(call),
                     list_ranks(late), late.size() == 1 ? "has" : "have", late.front(), doing);
}

std::string CollectiveMonitor::waiting_for() const {
  // Heartbeats are of different moments, so of a young call they would give a false picture.
  Duration longest = 2 * heartbeat_interval(context_.spec);
  std::optional<uint32_t> waiter;
  for (const auto& [rank, activity] : activities_) {
    if (activity.unfinished.empty() || age_of(activity.unfinished.front()) < longest) continue;
    longest = age_of(activity.unfinished.front());
    waiter = rank;
  }
  return waiter ? describe(*waiter, *present_call_of(*waiter)) : std::string();
}

std::string CollectiveMonitor::last_call_of(uint32_t rank) const {
  const auto found = activities_.find(rank);
  if (found == activities_.end() || !found->second.last) return {};
  return fmt::format(" The last collective that it told of was {}.", name_of(*found->second.last));
}

}  // namespace shardstep
