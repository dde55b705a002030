// The part of Node that counts: what its jobs take, whether another fits, and its status.

#include <set>

#include <fmt/format.h>

#include "common/base/text.h"
#include "server/node/node.h"
#include "server/node/roles.h"

namespace shardstep {

uint64_t Node::reserved_bytes(const std::string& job) const {
  uint64_t bytes = 0;
  for (const auto& [key, shard] : shards_) bytes += shard->reserved_bytes();
  for (const auto& [key, backup] : backups_) bytes += backup->reserved_bytes();
  for (const auto& [epoch, coordinator] : coordinators_)
    bytes += Placement::size_for(coordinator->spec());
  for (const auto& [name, copies] : parked_.all()) {
    if (name == job || role_of_job(memberships_, name) != nullptr) continue;
    for (const auto& [shard, copy] : copies) bytes += copy.reserved_bytes;
  }
  return bytes;
}

uint64_t Node::free_bytes(const std::string& job) const {
  return options_.memory_limit - std::min(options_.memory_limit, reserved_bytes(job));
}

size_t Node::shard_count() const {
  size_t count = shards_.size() + backups_.size();
  for (const auto& [job, copies] : parked_.all()) count += copies.size();
  return count;
}

void Node::check_job_limit(const JobSpec& spec, size_t place) const {
  std::set<Epoch> runs;
  for (const JobStateMachine* role : live_roles()) {
    // A run that has its coordinator here is counted already, and so is a replicated job.
    const bool is_counted = role->spec().name == spec.name &&
                            (is_replicated(spec) || (coordinators_.contains(role->epoch()) &&
                                                     !shards_.contains({role->epoch(), 0})));
    if (!is_counted) runs.insert(role->epoch());
  }
  if (runs.size() >= options_.job_limit) {
    throw UnavailableError(
        fmt::format("{} cannot start: server {} has {} jobs, which is its --max-jobs.",
                    job_label(spec), printable(spec.addresses[place]), runs.size()));
  }
  if (parked_.all().contains(spec.name)) return;
  // Even to place a vast job takes time and memory, so one that cannot fit is refused before that.
  constexpr uint64_t kCheapToPlace = uint64_t{4} << 20U;
  const uint64_t placing = Placement::size_for(spec);
  check_memory(spec, place, placing <= kCheapToPlace ? 0 : placing + ShardBudget::estimate(spec));
}

void Node::check_memory(const JobSpec& spec, size_t place, uint64_t needed) const {
  const uint64_t free = free_bytes();
  if (needed <= free) return;
  const bool has_tables = std::any_of(spec.tensors.begin(), spec.tensors.end(), has_rows);
  throw UnavailableError(fmt::format(
      "{} needs {} on server {}, which has {} free. Use more servers, or raise its --memory{}.",
      job_label(spec), format_bytes(needed), printable(spec.addresses[place]), format_bytes(free),
      has_tables ? ", or lower its --table-memory" : ""));
}

ServerStatus Node::status(bool with_timeline, Time now) const {
  // By name. While one run of a job gives way to the next, the later one stands for it.
  std::map<std::string, JobStatus> jobs;
  const auto entry = [&](const JobSpec& spec) -> JobStatus& {
    JobStatus& job = jobs[spec.name];
    job.name = spec.name;
    job.mode = spec.mode;
    if (!is_process_group(spec))
      job.step_on = steps_on_workers(spec) || spec.mode == Mode::Local ? "workers" : "servers";
    job.slots = spec.world_size;
    job.shards = static_cast<uint32_t>(spec.addresses.size());
    job.replicas = spec.replicas;
    return job;
  };
  for (const auto& [name, copies] : parked_.all()) {
    for (const auto& [index, copy] : copies) entry(*copy.spec).parked.push_back(index);
  }
  for (const auto& [key, backup] : backups_) entry(backup->spec()).backups.push_back(key.second);
  for (const auto& [epoch, election] : elections_)
    entry(election->spec()).election = election->waiting_for();
  for (const auto& [key, shard] : shards_) {
    JobStatus& job = entry(shard->spec());
    const ShardStatus own = shard->status();
    if (!job.shard || !is_replicated(shard->spec())) {
      job.shard = own;
      job.primaries = {own.index};
      continue;
    }
    job.primaries.push_back(own.index);
    job.shard->reserved_bytes += own.reserved_bytes;
    job.shard->received_bytes += own.received_bytes;
    job.shard->sent_bytes += own.sent_bytes;
    if (job.shard->waiting_for.empty()) job.shard->waiting_for = own.waiting_for;
  }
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
