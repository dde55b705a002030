// The part of Node that counts: what its jobs take, whether another fits, and its status.

#include <set>

#include <fmt/format.h>

#include "common/base/text.h"
#include "server/node/node.h"

namespace shardstep {

uint64_t Node::reserved_bytes() const {
  uint64_t bytes = 0;
  for (const auto& [epoch, shard] : shards_) bytes += shard->reserved_bytes();
  for (const auto& [epoch, coordinator] : coordinators_)
    bytes += Placement::size_for(coordinator->spec());
  return bytes;
}

uint64_t Node::free_bytes() const {
  return options_.memory_limit - std::min(options_.memory_limit, reserved_bytes());
}

void Node::check_job_limit(const JobSpec& spec, size_t shard) const {
  std::set<Epoch> runs;
  for (const JobStateMachine* role : live_roles()) {
    // A run that has its coordinator here is counted already.
    if (role->spec().name != spec.name || !coordinators_.contains(role->epoch()) ||
        shards_.contains(role->epoch())) {
      runs.insert(role->epoch());
    }
  }
  if (runs.size() >= options_.job_limit) {
    throw UnavailableError(
        fmt::format("{} cannot start: server {} has {} jobs, which is its --max-jobs.",
                    job_label(spec), printable(spec.addresses[shard]), runs.size()));
  }
  // Even to place a vast job takes time and memory, so one that cannot fit is refused before that.
  constexpr uint64_t kCheapToPlace = uint64_t{4} << 20U;
  const uint64_t placing = Placement::size_for(spec);
  check_memory(spec, shard, placing <= kCheapToPlace ? 0 : placing + ShardBudget::estimate(spec));
}

void Node::check_memory(const JobSpec& spec, size_t shard, uint64_t needed) const {
  const uint64_t free = free_bytes();
  if (needed <= free) return;
  const bool has_tables = std::any_of(spec.tensors.begin(), spec.tensors.end(), has_rows);
  throw UnavailableError(fmt::format(
      "{} needs {} on server {}, which has {} free. Use more servers, or raise its --memory{}.",
      job_label(spec), format_bytes(needed), printable(spec.addresses[shard]), format_bytes(free),
      has_tables ? ", or lower its --table-memory" : ""));
}

ServerStatus Node::status(bool with_timeline, Time now) const {
  // By name. While one run of a job gives way to the next, the later one stands for it.
  std::map<std::string, JobStatus> jobs;
  const auto entry = [&](const JobSpec& spec) -> JobStatus& {
    JobStatus& job = jobs[spec.name];
    job.name = spec.name;
    job.mode = spec.mode;
    job.slots = spec.world_size;
    job.shards = static_cast<uint32_t>(spec.addresses.size());
    return job;
  };
  for (const auto& [epoch, shard] : shards_) entry(shard->spec()).shard = shard->status();
  for (const auto& [epoch, coordinator] : coordinators_) {
    entry(coordinator->spec()).coordinator = coordinator->status(with_timeline, now);
  }
  ServerStatus status{.server_id = options_.server_id,
                      .stopping = shutting_down_,
                      .memory_limit = options_.memory_limit,
                      .memory_reserved = reserved_bytes(),
                      .job_limit = options_.job_limit,
                      .refused_requests = refusals_,
                      .runs_started = runs_};
  for (auto& [name, job] : jobs) status.jobs.push_back(std::move(job));
  return status;
}

}  // namespace shardstep
