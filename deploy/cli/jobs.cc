#include "deploy/cli/jobs.h"

#include <deque>
#include <map>

#include <fmt/chrono.h>
#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include "common/text.h"
#include "deploy/cli/ask.h"
#include "server/job_list.h"
#include "storage/catalog.h"
#include "storage/data_dir.h"

namespace shardstep {
namespace {

std::vector<Address> servers_of(const JobSource& source) {
  const std::string list =
      source.servers.empty() ? environment("SHARDSTEP_SERVERS").value_or("") : source.servers;
  if (list.empty()) throw UsageError("give --servers or --data-dir, or set SHARDSTEP_SERVERS.");
  return parse_server_list(list);
}

std::vector<std::filesystem::path> folders_of(const JobSource& source) {
  return find_data_dirs(
      std::vector<std::filesystem::path>(source.data_dirs.begin(), source.data_dirs.end()));
}

std::map<std::string, msg::JobInfo> find_jobs(const JobSource& source) {
  std::map<std::string, msg::JobInfo> jobs;
  const auto add = [&](const std::vector<msg::JobInfo>& list) {
    for (const msg::JobInfo& seen : list) {
      msg::JobInfo& job = jobs[seen.name];
      const msg::JobInfo before = job;
      if (seen.time_ms >= job.time_ms) job = seen;
      job.running = before.running || seen.running;
      job.bytes = before.bytes + seen.bytes;
    }
  };
  if (!source.data_dirs.empty()) {
    add(describe_jobs(folders_of(source)));
    return jobs;
  }
  for (const Address& server : servers_of(source))
    add(ask<msg::Jobs>(server, source.access, msg::ListJobs{}).jobs);
  return jobs;
}

std::string local_time(int64_t milliseconds) {
  return fmt::format("{:%F %T}", fmt::localtime(milliseconds / 1000));
}

}  // namespace

void list_jobs(const JobSource& source, bool as_json) {
  const auto jobs = find_jobs(source);
  // Whether a job is running cannot be told from its files.
  const auto state = [&](const msg::JobInfo& job) {
    return job.running ? "running" : source.data_dirs.empty() ? "idle" : "stored";
  };
  if (as_json) {
    auto list = nlohmann::ordered_json::array();
    for (const auto& [name, job] : jobs) {
      auto& entry = list.emplace_back(nlohmann::ordered_json{{"name", name},
                                                             {"state", state(job)},
                                                             {"checkpoints", job.checkpoints},
                                                             {"bytes", job.bytes}});
      if (job.checkpoints == 0) continue;
      entry.update({{"step", job.step}, {"time_ms", job.time_ms}, {"shards", job.shards}});
    }
    return fmt::print("{}\n", list.dump(2, ' ', true, nlohmann::json::error_handler_t::replace));
  }
  constexpr std::string_view kRow = "{:8} {:>10}  {:19}  {:>6}  {:>4}  {:>10}  {}\n";
  fmt::print(kRow, "STATE", "STEP", "SAVED", "SHARDS", "KEPT", "SIZE", "JOB");
  for (const auto& [name, job] : jobs) {
    const auto known = [saved = job.checkpoints > 0](const std::string& text) {
      return saved ? text : "-";
    };
    fmt::print(kRow, state(job), known(std::to_string(job.step)), known(local_time(job.time_ms)),
               known(std::to_string(job.shards)), job.checkpoints, format_bytes(job.bytes),
               printable(name));
  }
}

void delete_jobs(const JobSource& source, const std::vector<std::string>& names) {
  // Every folder is locked, or every server has answered, before anything is removed.
  std::deque<DataDir> locks;
  const auto folders =
      source.data_dirs.empty() ? std::vector<std::filesystem::path>() : folders_of(source);
  for (const auto& folder : folders) locks.emplace_back(folder);
  const auto jobs = find_jobs(source);

  for (const std::string& name : names) {
    bool found = false;
    for (const auto& folder : folders) found = JobFolder(folder, name).remove() || found;
    if (folders.empty()) {
      for (const Address& server : servers_of(source)) {
        found =
            ask<msg::Deleted>(server, source.access, msg::DeleteJob{.name = name}).found || found;
      }
    }
    if (!found && !jobs.contains(name)) {
      throw DataError(fmt::format(
          "there is no job {}. `shardstep jobs list` shows those there are.", quote(name)));
    }
    fmt::print("deleted job {}\n", quote(name));
  }
}

}  // namespace shardstep
