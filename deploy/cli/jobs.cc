#include "deploy/cli/jobs.h"

#include <algorithm>
#include <deque>
#include <functional>
#include <map>
#include <set>
#include <thread>

#include <fmt/chrono.h>
#include <fmt/format.h>
#include <fmt/ranges.h>
#include <nlohmann/json.hpp>

#include "common/base/text.h"
#include "common/net/server_connection.h"
#include "storage/checkpoint/catalog.h"
#include "storage/files/data_dir.h"

namespace shardstep {
namespace {

std::vector<Address> servers_of(const JobSource& source) {
  return servers_to_ask(source.servers, "--servers or --data-dir");
}

std::vector<msg::JobInfo> jobs_on(const Address& server, const JobSource& source) {
  return ServerConnection(server, source.access).ask<msg::Jobs>(msg::ListJobs{}).jobs;
}

void warn_of_jobs(const std::string& text) {
  fmt::print(stderr, "shardstep: {}\n", printable(text));
}

std::vector<std::filesystem::path> folders_of(const JobSource& source) {
  return find_data_dirs(
      std::vector<std::filesystem::path>(source.data_dirs.begin(), source.data_dirs.end()),
      warn_of_jobs);
}

std::map<std::string, msg::JobInfo> find_jobs(const JobSource& source) {
  std::map<std::string, msg::JobInfo> jobs;
  const auto add = [&](const std::vector<msg::JobInfo>& list) {
    for (const msg::JobInfo& seen : list) {
      if (!seen.read_error.empty()) warn_of_jobs(seen.read_error);
      msg::JobInfo& job = jobs[seen.name];
      const msg::JobInfo before = job;
      if (std::pair(seen.time_ms, seen.checkpoints > 0) >=
          std::pair(job.time_ms, job.checkpoints > 0))
        job = seen;
      job.running = before.running || seen.running;
      job.current_step = std::max(before.current_step, seen.current_step);
      job.bytes = before.bytes + seen.bytes;
    }
  };
  if (!source.data_dirs.empty()) {
    add(describe_jobs(folders_of(source)));
    return jobs;
  }
  for (const Address& server : servers_of(source)) add(jobs_on(server, source));
  return jobs;
}

std::string local_time(int64_t milliseconds) {
  return fmt::format("{:%F %T}", fmt::localtime(milliseconds / 1000));
}

/// A server or a data folder, from which jobs can be deleted.
struct JobHolder {
  std::string label;
  std::vector<msg::JobInfo> jobs;
  /// Returns false if it had no files of that job.
  std::function<bool(const std::string&)> remove;

  /// Null if it has nothing of the job.
  const msg::JobInfo* find(const std::string& name) const {
    const std::string placeholder = placeholder_name(JobFolder({}, name));
    const msg::JobInfo* found = nullptr;
    for (const msg::JobInfo& job : jobs) {
      if (job.name == name || (job.name == placeholder && found == nullptr)) found = &job;
    }
    return found;
  }
};

/// Adds a lock for each data folder to `locks`.
std::vector<JobHolder> holders_of(const JobSource& source, std::deque<DataDir>& locks) {
  std::vector<JobHolder> holders;
  if (source.data_dirs.empty()) {
    for (const Address& server : servers_of(source)) {
      const auto remove = [server, &source](const std::string& name) {
        return ServerConnection(server, source.access)
            .ask<msg::Deleted>(msg::DeleteJob{.name = name})
            .found;
      };
      holders.push_back({"server " + printable(server.str()), jobs_on(server, source), remove});
    }
    return holders;
  }
  for (const std::filesystem::path& folder : folders_of(source)) {
    locks.emplace_back(folder);
    const auto remove = [folder](const std::string& name) {
      return JobFolder(folder, name).remove();
    };
    holders.push_back({quote(folder.string()), describe_jobs({folder}), remove});
  }
  return holders;
}

/// The shards of `job` that none of `pieces` has. Those may be of several jobs of one name.
std::vector<uint32_t> shards_lacking(const msg::JobInfo& job,
                                     const std::vector<const msg::JobInfo*>& pieces) {
  std::set<uint32_t> held;
  size_t untold = 0;
  for (const msg::JobInfo* piece : pieces) {
    const bool same = job.job_id == 0 || piece->job_id == 0 || piece->job_id == job.job_id;
    if (!same || piece->shards != job.shards) continue;
    held.insert(piece->held.begin(), piece->held.end());
    // A server of the first release does not say which shard it has.
    if (piece->held.empty() && piece->bytes > 0) ++untold;
  }
  std::vector<uint32_t> lacking;
  const auto shards = std::min<size_t>(job.shards, limits::kServers);
  for (uint32_t shard = 0; shard < shards; ++shard) {
    if (!held.contains(shard)) lacking.push_back(shard);
  }
  return lacking.size() > untold ? lacking : std::vector<uint32_t>();
}

DataError no_such_job(const std::string& name) {
  return DataError(
      fmt::format("there is no job {}. `shardstep jobs list` shows those there are.", quote(name)));
}

void check_deletable(const std::vector<JobHolder>& holders, const std::string& name,
                     std::string_view places, bool force) {
  std::vector<const msg::JobInfo*> pieces;
  for (const JobHolder& holder : holders) {
    if (const msg::JobInfo* piece = holder.find(name)) pieces.push_back(piece);
  }
  if (pieces.empty()) throw no_such_job(name);
  for (const msg::JobInfo* piece : pieces) {
    if (piece->in_use) throw still_running(name);
  }
  for (const msg::JobInfo* piece : pieces) {
    const std::vector<uint32_t> lacking = shards_lacking(*piece, pieces);
    if (lacking.empty() || force) continue;
    throw DataError(fmt::format(
        "job {0} has {1} shards, and these {2} lack shard{3} {4}, so nothing was deleted. Give all "
        "of its {2}. If the rest of the job is gone for good, add --force.",
        quote(name), piece->shards, places, lacking.size() > 1 ? "s" : "",
        fmt::join(lacking, ", ")));
  }
}

void delete_everywhere(const std::vector<JobHolder>& holders, const std::string& name) {
  // The job's first server goes first. It alone can tell that a new run has just begun.
  std::vector<const JobHolder*> order;
  order.reserve(holders.size());
  for (const JobHolder& holder : holders) order.push_back(&holder);
  std::stable_partition(order.begin(), order.end(), [&](const JobHolder* holder) {
    const msg::JobInfo* piece = holder->find(name);
    return piece != nullptr && !piece->held.empty() && piece->held.front() == 0;
  });
  bool found = false;
  for (const JobHolder* holder : order) {
    const msg::JobInfo* piece = holder->find(name);
    try {
      found = holder->remove(name) || found || (piece != nullptr && piece->running);
    } catch (const Error& error) {
      if (!found) throw;
      throw Error(error.code(),
                  fmt::format("job {} is only partly deleted, since {} failed: {} To finish, give "
                              "the command again with --force.",
                              quote(name), holder->label, error.what()));
    }
  }
  if (!found) throw no_such_job(name);
}

/// Returns false if the server does not coordinate a run of the job.
bool stop_on(ServerConnection& server, const std::string& name) {
  constexpr std::chrono::seconds kBetweenReports(10);
  msg::StopJob request{.name = name};
  for (Time next_report = Clock::now() + kBetweenReports;;) {
    const auto answer = server.ask<msg::Stopping>(request);
    if (answer.epoch == 0) return request.epoch != 0;
    if (!answer.error.empty()) {
      throw DataError(fmt::format(
          "job {} has stopped, but {} The servers keep its last step, and save it once they can.",
          quote(name), printable(answer.error)));
    }
    if (Clock::now() >= next_report) {
      warn_of_jobs(fmt::format("job {} is still stopping: {}", quote(name), answer.waiting_for));
      next_report += kBetweenReports;
    }
    request.epoch = answer.epoch;
    std::this_thread::sleep_for(std::chrono::milliseconds(20));
  }
}

void stop_job(const JobSource& source, const std::vector<Address>& servers,
              const std::string& name) {
  const bool was_running = std::any_of(servers.begin(), servers.end(), [&](const Address& address) {
    ServerConnection server(address, source.access);
    server.require_revision(2, "`shardstep jobs stop`");
    return stop_on(server, name);
  });
  const msg::JobInfo job = find_jobs(source)[name];
  if (job.running && !was_running) {
    throw UnavailableError(fmt::format(
        "job {} can only be stopped by its first server, which is not among these.", quote(name)));
  }
  fmt::print(
      "job {} {}, and {}\n", quote(name), was_running ? "has stopped" : "was not running",
      job.checkpoints > 0 ? fmt::format("is saved at step {}", job.step) : "has no checkpoint");
}

}  // namespace

void stop_jobs(const JobSource& source, const std::vector<std::string>& names) {
  const std::vector<Address> servers = servers_to_ask(source.servers, "--servers");
  const auto jobs = find_jobs(source);
  for (const std::string& name : names) {
    if (!jobs.contains(name)) throw no_such_job(name);
  }
  for (const std::string& name : names) stop_job(source, servers, name);
}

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
      if (job.current_step >= 0) entry["current_step"] = job.current_step;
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
    fmt::print(
        kRow, state(job),
        job.current_step >= 0 ? std::to_string(job.current_step) : known(std::to_string(job.step)),
        known(local_time(job.time_ms)), known(std::to_string(job.shards)), job.checkpoints,
        format_bytes(job.bytes), printable(name));
  }
}

void delete_jobs(const JobSource& source, const std::vector<std::string>& names, bool force) {
  // Every folder is locked, or every server has answered, before anything is removed.
  std::deque<DataDir> locks;
  const std::vector<JobHolder> holders = holders_of(source, locks);
  for (const std::string& name : names) {
    check_deletable(holders, name, source.data_dirs.empty() ? "servers" : "data folders", force);
  }
  std::set<std::string> deleted;
  for (const std::string& name : names) {
    if (!deleted.insert(name).second) continue;
    delete_everywhere(holders, name);
    fmt::print("deleted job {}\n", quote(name));
  }
}

}  // namespace shardstep
