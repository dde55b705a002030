#include <array>

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <nlohmann/json.hpp>

#include "server/monitoring/reports.h"

namespace shardstep {
namespace {

using StatusJson = nlohmann::ordered_json;

StatusJson text_or_null(const std::string& text) {
  return text.empty() ? StatusJson() : StatusJson(text);
}

StatusJson checkpoint_entry(const CheckpointStatus& checkpoint) {
  const bool resumed = checkpoint.time_ms == 0;
  return {{"step", checkpoint.step},
          {"time_ms", resumed ? StatusJson() : StatusJson(checkpoint.time_ms)},
          {"duration_seconds", resumed ? StatusJson() : StatusJson(checkpoint.seconds)}};
}

StatusJson step_time_entry(const StepTime& time) {
  return {{"compute_seconds", time.compute},
          {"link_seconds", time.link},
          {"servers_seconds", time.servers},
          {"other_workers_seconds", time.other_workers},
          {"checkpoints_seconds", time.checkpoints},
          {"slow_rank", time.slow_rank ? StatusJson(*time.slow_rank) : StatusJson()},
          {"slow_worker", time.slow_rank ? StatusJson(time.slow_worker) : StatusJson()},
          {"advice", text_or_null(time.advice)}};
}

StatusJson copies_entry(const ReplicaStatus& copies) {
  return {{"term", copies.term},
          {"missing", copies.missing},
          {"rebuilding", copies.rebuilding},
          {"shortfall", text_or_null(copies.shortfall)},
          {"absent_servers", copies.absent}};
}

StatusJson coordinator_fields(const CoordinatorStatus& job) {
  auto staleness = StatusJson::array();
  for (const auto& [versions, pushes] : job.staleness) {
    staleness.push_back({{"staleness", versions}, {"pushes", pushes}});
  }
  auto workers = StatusJson::array();
  for (const WorkerStatus& worker : job.workers) {
    workers.push_back({{"rank", worker.rank},
                       {"name", worker.name.empty() ? StatusJson() : StatusJson(worker.name)},
                       {"seat", worker.seat},
                       {"process", worker.process},
                       {"waiting", worker.waiting},
                       {"compute_seconds", worker.compute_seconds},
                       {"wait_seconds", worker.wait_seconds},
                       {"silent_seconds", worker.silent_seconds}});
  }
  return {{"state", job.state},
          {"step", job.step},
          {"steps_per_second", job.steps_per_second},
          {"seconds_since_step", job.seconds_since_step},
          {"step_time", job.step_time ? step_time_entry(*job.step_time) : StatusJson()},
          {"skipped_steps", job.skipped_steps},
          {"checkpoint", job.checkpoint ? checkpoint_entry(*job.checkpoint) : StatusJson()},
          {"checkpoint_error", text_or_null(job.checkpoint_error)},
          {"checkpoint_failures", job.checkpoint_failures},
          {"copies", job.replicas ? copies_entry(*job.replicas) : StatusJson()},
          {"staleness", std::move(staleness)},
          {"workers_lost", job.workers_lost},
          {"workers", std::move(workers)}};
}

StatusJson job_entry(const JobStatus& job) {
  constexpr std::array kModes = {"sync", "async", "elastic", "local"};
  const ShardStatus shard = job.shard.value_or(ShardStatus{});
  std::string waiting_for = job.coordinator ? job.coordinator->waiting_for : "";
  if (!shard.waiting_for.empty()) {
    waiting_for += fmt::format("{}on shard {}, {}", waiting_for.empty() ? "" : "; ",
                               fmt::join(job.primaries, " or "), shard.waiting_for);
  }
  StatusJson entry = {{"name", job.name},
                      {"mode", kModes.at(static_cast<size_t>(job.mode))},
                      {"step_on", text_or_null(job.step_on)},
                      {"slots", job.slots},
                      {"shards", job.shards},
                      {"shards_seen", job.primaries},
                      {"replicas", job.replicas},
                      {"backups", job.backups},
                      {"parked", job.parked},
                      {"election", text_or_null(job.election)},
                      {"coordinator_seen", job.coordinator.has_value()},
                      {"waiting_for", text_or_null(waiting_for)},
                      {"received_bytes", shard.received_bytes},
                      {"sent_bytes", shard.sent_bytes},
                      {"reserved_bytes", shard.reserved_bytes}};
  if (job.coordinator) entry.update(coordinator_fields(*job.coordinator));
  return entry;
}

}  // namespace

std::string status_json(const ServerStatus& status) {
  auto jobs = StatusJson::array();
  for (const JobStatus& job : status.jobs) jobs.push_back(job_entry(job));
  const StatusJson report = {
      {"format", kStatusFormat},
      {"version", SHARDSTEP_VERSION},
      // As text, because JavaScript and jq round a number of 64 bits.
      {"server_id", fmt::format("{:016x}", status.server_id)},
      {"address", status.address},
      {"access", status.access},
      {"uptime_seconds", status.uptime_seconds},
      {"stopping", status.stopping},
      {"memory_limit_bytes", status.memory_limit},
      {"memory_reserved_bytes", status.memory_reserved},
      {"job_limit", status.job_limit},
      {"connections", status.connections},
      {"connection_limit", status.connection_limit},
      {"denied_connections", status.denied_connections},
      {"refused_requests", status.refused_requests},
      {"runs_started", status.runs_started},
      {"jobs", std::move(jobs)},
  };
  return report.dump(-1, ' ', true, StatusJson::error_handler_t::replace);
}

}  // namespace shardstep
