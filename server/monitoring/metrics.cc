#include <sys/resource.h>
#include <unistd.h>

#include <array>
#include <filesystem>
#include <fstream>
#include <map>

#include <fmt/format.h>

#include "common/base/text.h"
#include "server/monitoring/reports.h"

namespace shardstep {
namespace {

/// Gathers samples in any order, and prints those of each metric together.
class Exposition {
 public:
  /// A name that ends in _total is a counter's, and any other a gauge's.
  template <typename Value>
  void add(std::string_view name, std::string_view labels, Value value, std::string_view help) {
    sample(family(name, name.ends_with("_total") ? "counter" : "gauge", help), name, labels, value);
  }

  void add_histogram(std::string_view name, std::string_view labels, const Staleness& counts,
                     std::string_view help) {
    std::string& lines = family(name, "histogram", help);
    const std::string bucket = fmt::format("{}_bucket", name);
    constexpr std::array kBounds = {0, 1, 2, 4, 8, 16, 32, 64, 128, 256};
    for (const int bound : kBounds) {
      int64_t within = 0;
      for (const auto& [value, count] : counts) within += value <= bound ? count : 0;
      sample(lines, bucket, fmt::format(R"({},le="{}")", labels, bound), within);
    }
    int64_t all = 0;
    int64_t sum = 0;
    for (const auto& [value, count] : counts) {
      all += count;
      sum += value * count;
    }
    sample(lines, bucket, fmt::format(R"({},le="+Inf")", labels), all);
    sample(lines, fmt::format("{}_sum", name), labels, sum);
    sample(lines, fmt::format("{}_count", name), labels, all);
  }

  std::string text() const {
    std::string all;
    for (const auto& [name, lines] : families_) all += lines;
    return all;
  }

 private:
  std::string& family(std::string_view name, std::string_view type, std::string_view help) {
    std::string& lines = families_[name];
    if (lines.empty()) lines = fmt::format("# HELP {0} {1}\n# TYPE {0} {2}\n", name, help, type);
    return lines;
  }

  template <typename Value>
  static void sample(std::string& lines, std::string_view name, std::string_view labels,
                     Value value) {
    lines += labels.empty() ? fmt::format("{} {}\n", name, value)
                            : fmt::format("{}{{{}}} {}\n", name, labels, value);
  }

  /// The names are literals.
  std::map<std::string_view, std::string> families_;
};

std::string with_backslash_before(std::string_view special, std::string_view text) {
  std::string result;
  for (const char c : text) {
    if (special.find(c) != std::string_view::npos) result += '\\';
    result += c;
  }
  return result;
}

std::string label_for_job(const std::string& name) {
  // Doubling the name's own backslashes keeps it apart from a name that printable() escapes, as
  // two jobs must not share a series.
  const std::string value = printable(with_backslash_before("\\", name));
  return fmt::format(R"(job_name="{}")", with_backslash_before("\\\"", value));
}

void add_server_metrics(Exposition& out, const ServerStatus& server) {
  out.add("shardstep_build_info", "version=\"" SHARDSTEP_VERSION "\"", 1, "The server's version.");
  out.add("shardstep_uptime_seconds", "", server.uptime_seconds, "Time since the server started.");
  out.add("shardstep_memory_limit_bytes", "", server.memory_limit, "Memory that jobs may reserve.");
  out.add("shardstep_memory_reserved_bytes", "", server.memory_reserved,
          "Memory that jobs have reserved.");
  out.add("shardstep_jobs", "", server.jobs.size(), "Jobs in memory.");
  out.add("shardstep_job_limit", "", server.job_limit, "The most jobs that may be in memory.");
  out.add("shardstep_connections", "", server.connections, "Open connections, other than HTTP.");
  out.add("shardstep_connection_limit", "", server.connection_limit,
          "The most connections that may be open.");
  out.add("shardstep_denied_connections_total", "", server.denied_connections,
          "Connections that were turned away.");
  out.add("shardstep_refused_requests_total", "", server.refused_requests,
          "Requests that were answered with an error.");
  out.add("shardstep_runs_started_total", "", server.runs_started, "Runs of jobs that have begun.");
}

void add_shard_metrics(Exposition& out, const std::string& label, const ShardStatus& shard) {
  out.add("shardstep_job_received_bytes_total", label, shard.received_bytes,
          "Payload that this server has received from workers.");
  out.add("shardstep_job_sent_bytes_total", label, shard.sent_bytes,
          "Payload that this server has sent to workers.");
  out.add("shardstep_job_reserved_bytes", label, shard.reserved_bytes,
          "Memory that the job has reserved on this server.");
}

void add_role_metrics(Exposition& out, const std::string& label, const JobStatus& job) {
  out.add("shardstep_job_replicas", label, job.replicas, "Copies that each shard should have.");
  out.add("shardstep_job_served_shards", label, job.primaries.size(),
          "Shards that this server serves to workers.");
  out.add("shardstep_job_backup_shards", label, job.backups.size(),
          "Shards of which this server keeps a backup.");
  out.add("shardstep_job_parked_shards", label, job.parked.size(),
          "Shards that this server keeps in memory between two runs.");
  out.add("shardstep_job_electing", label, job.election.empty() ? 0 : 1,
          "1 if this server is trying to become the job's coordinator.");
}

void add_copy_metrics(Exposition& out, const std::string& label, const ReplicaStatus& copies) {
  out.add("shardstep_job_missing_copies", label, copies.missing,
          "Copies of shards that the job is short of.");
  out.add("shardstep_job_rebuilding_copies", label, copies.rebuilding,
          "Missing copies that are being rebuilt.");
  out.add("shardstep_job_absent_servers", label, copies.absent.size(),
          "Servers of the job that its run is without.");
}

void add_coordinator_metrics(Exposition& out, const std::string& label, Mode mode,
                             const CoordinatorStatus& job) {
  out.add("shardstep_job_step", label, job.step, "Steps that the job has taken.");
  out.add("shardstep_job_steps_per_second", label, job.steps_per_second, "The recent pace.");
  out.add("shardstep_job_seconds_since_step", label, job.seconds_since_step,
          "Time since the last step.");
  out.add("shardstep_job_workers", label, job.workers.size(), "Workers in the job.");
  out.add("shardstep_job_workers_lost_total", label, job.workers_lost,
          "Workers that died or fell silent.");
  out.add("shardstep_job_skipped_steps_total", label, job.skipped_steps,
          "Steps whose update was skipped.");
  out.add("shardstep_job_checkpoint_failing", label, job.checkpoint_error.empty() ? 0 : 1,
          "1 if the last attempt at a checkpoint failed.");
  out.add("shardstep_job_checkpoint_failures_total", label, job.checkpoint_failures,
          "Attempts at a checkpoint that failed.");
  add_copy_metrics(out, label, job.replicas.value_or(ReplicaStatus{}));
  if (job.checkpoint) {
    out.add("shardstep_job_checkpoint_step", label, job.checkpoint->step,
            "The step of the last checkpoint.");
  }
  if (job.checkpoint && job.checkpoint->time_ms != 0) {
    out.add("shardstep_job_checkpoint_timestamp_seconds", label,
            static_cast<double>(job.checkpoint->time_ms) / 1000,
            "When this run last completed a checkpoint, since 1970.");
  }
  if (mode == Mode::Async) {
    out.add_histogram("shardstep_job_staleness", label, job.staleness,
                      "Updates between the weights that a push was computed from and the push.");
  }
  for (const WorkerStatus& worker : job.workers) {
    const std::string labels =
        fmt::format(R"({},rank="{}",seat="{}")", label, worker.rank, worker.seat);
    out.add("shardstep_worker_compute_seconds_total", labels, worker.compute_seconds,
            "Time outside calls that wait for the servers.");
    out.add("shardstep_worker_wait_seconds_total", labels, worker.wait_seconds,
            "Time inside calls that wait for the servers.");
  }
}

/// With the names that Prometheus's own clients use. What cannot be read is left out.
void add_process_metrics(Exposition& out) {
  uint64_t mapped = 0;
  uint64_t resident = 0;
  if (std::ifstream("/proc/self/statm") >> mapped >> resident) {
    out.add("process_resident_memory_bytes", "", resident * sysconf(_SC_PAGESIZE),
            "Resident memory.");
  }
  std::error_code error;
  uint64_t open = 0;
  for (std::filesystem::directory_iterator file("/proc/self/fd", error), end; !error && file != end;
       file.increment(error)) {
    ++open;
  }
  // One of them is the listing's own.
  if (!error) out.add("process_open_fds", "", open - 1, "Open files.");
  if (rlimit limit{}; getrlimit(RLIMIT_NOFILE, &limit) == 0) {
    out.add("process_max_fds", "", limit.rlim_cur, "The most files that may be open.");
  }
  if (timespec used{}; clock_gettime(CLOCK_PROCESS_CPUTIME_ID, &used) == 0) {
    out.add("process_cpu_seconds_total", "",
            static_cast<double>(used.tv_sec) + static_cast<double>(used.tv_nsec) / 1e9,
            "CPU time, in user space and in the kernel.");
  }
}

}  // namespace

std::string metrics_text(const ServerStatus& status) {
  Exposition out;
  add_server_metrics(out, status);
  add_process_metrics(out);
  for (const JobStatus& job : status.jobs) {
    const std::string label = label_for_job(job.name);
    add_role_metrics(out, label, job);
    if (job.shard) add_shard_metrics(out, label, *job.shard);
    if (job.coordinator) add_coordinator_metrics(out, label, job.mode, *job.coordinator);
  }
  return out.text();
}

}  // namespace shardstep
