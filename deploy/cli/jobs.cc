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
#include "deploy/cli/job_survey.h"
#include "storage/checkpoint/catalog.h"
#include "storage/files/data_dir.h"

namespace shardstep {
namespace {

std::string local_time(int64_t milliseconds) {
  return fmt::format("{:%F %T}", fmt::localtime(milliseconds / 1000));
}

/// A server or a data folder, from which jobs can be deleted.
struct JobHolder {
  std::string label;
  uint64_t server_id = 0;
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
      ServerConnection connection(server, source.access);
      holders.push_back({"server " + printable(server.str()), connection.server_id(),
                         connection.ask<msg::Jobs>(msg::ListJobs{}).jobs, remove});
    }
    return holders;
  }
  for (const std::filesystem::path& folder : folders_of(source)) {
    const DataDir& lock = locks.emplace_back(folder);
    const auto remove = [folder](const std::string& name) {
      return JobFolder(folder, name).remove();
    };
    holders.push_back({quote(folder.string()), lock.server_id(), jobs_in(folder), remove});
  }
  return holders;
}

/// False for jobs that only share a name.
bool is_piece_of(const msg::JobInfo& job, const msg::JobInfo& piece) {
  return (job.job_id == 0 || piece.job_id == 0 || piece.job_id == job.job_id) &&
         piece.shards == job.shards;
}

/// The shards of `job` that none of `pieces` has. Those may be of several jobs of one name.
std::vector<uint32_t> shards_lacking(const msg::JobInfo& job,
                                     const std::vector<const msg::JobInfo*>& pieces) {
  std::set<uint32_t> held;
  size_t untold = 0;
  for (const msg::JobInfo* piece : pieces) {
    if (!is_piece_of(job, *piece)) continue;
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

/// With replicas, some of the servers may have every shard between them.
void require_all_servers(const std::vector<JobHolder>& holders, const msg::JobInfo& job,
                         const std::string& name, std::string_view places) {
  std::set<uint64_t> servers;
  for (const JobHolder& holder : holders) {
    const msg::JobInfo* piece = holder.find(name);
    if (piece != nullptr && is_piece_of(job, *piece)) servers.insert(holder.server_id);
  }
  if (servers.size() >= job.shards) return;
  throw DataError(fmt::format(
      "job {0} has replicas on {1} servers, and is on only {2} of these {3}, so nothing was "
      "deleted. A server that is left out would bring its old data back. Give all of its {3}. If "
      "the others are empty or gone for good, add --force.",
      quote(name), job.shards, servers.size(), places));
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
  if (force) return;
  for (const msg::JobInfo* piece : pieces) {
    if (piece->replicas > 1) require_all_servers(holders, *piece, name, places);
    const std::vector<uint32_t> lacking = shards_lacking(*piece, pieces);
    if (lacking.empty()) continue;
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

/// Returns false if none of them coordinates a run of the job.
bool stop_on_any(const std::vector<Address>& servers, const Access& access,
                 const std::string& name) {
  return std::any_of(servers.begin(), servers.end(), [&](const Address& address) {
    ServerConnection server(address, access);
    server.require_revision(kRevisionOfTasks, "`shardstep jobs stop`");
    return stop_on(server, name);
  });
}

/// Nothing if no server has the job in memory. Otherwise why it has no coordinator, which is empty
/// if it may have one elsewhere.
std::optional<std::string> vacancy_of(const std::vector<Address>& servers, const Access& access,
                                      const std::string& name) {
  std::optional<std::string> found;
  for (const Address& server : servers) {
    const auto status =
        nlohmann::json::parse(ServerConnection(server, access).status(), nullptr, false);
    expect(status.contains("jobs"), "a server answered another question");
    for (const auto& job : status["jobs"]) {
      if (job.value("name", "") != name) continue;
      const auto election = job.value("election", nlohmann::json());
      if (election.is_string()) return election.get<std::string>();
      if (!found) found.emplace();
      if (!job.value("parked", nlohmann::json()).empty())
        found = "its shards are parked until a worker can reach most of its servers";
    }
  }
  return found;
}

/// As stop_on_any(), for a job with replicas, which may be between two coordinators.
bool stop_once_elected(const std::vector<Address>& servers, const Access& access,
                       const std::string& name) {
  constexpr std::chrono::seconds kTimeToElect(6);
  for (const Time deadline = Clock::now() + kTimeToElect; !stop_on_any(servers, access, name);) {
    const std::optional<std::string> vacancy = vacancy_of(servers, access, name);
    const bool is_late = Clock::now() >= deadline;
    if (!vacancy || (is_late && vacancy->empty())) return false;
    if (is_late) {
      throw UnavailableError(fmt::format("job {} has no coordinator that could save it: {}.",
                                         quote(name), printable(*vacancy)));
    }
    std::this_thread::sleep_for(std::chrono::milliseconds(50));
  }
  return true;
}

void stop_job(const JobSource& source, const JobSurvey& before, const std::string& name) {
  const bool has_replicas = before.jobs().at(name).replicas > 1;
  const bool was_running = has_replicas ? stop_once_elected(before.servers(), source.access, name)
                                        : stop_on_any(before.servers(), source.access, name);
  const JobSurvey after(source);
  const msg::JobInfo job = after.jobs().contains(name) ? after.jobs().at(name) : msg::JobInfo();
  if (job.running && !was_running) {
    throw UnavailableError(
        fmt::format("job {} can only be stopped by its {}, which is not among these.", quote(name),
                    has_replicas ? "coordinator" : "first server"));
  }
  fmt::print(
      "job {} {}, and {}\n", quote(name), was_running ? "has stopped" : "was not running",
      job.checkpoints > 0 ? fmt::format("is saved at step {}", job.step) : "has no checkpoint");
}

void warn_of_absences(const JobSurvey& survey) {
  for (const Error& absence : survey.absences())
    warn_of_jobs(fmt::format("warning: {} Going on without it.", absence.what()));
}

struct ListedJob {
  const msg::JobInfo& info;
  const char* state;
  std::optional<uint32_t> missing_copies;
};

void print_jobs_as_json(const std::vector<ListedJob>& jobs) {
  auto list = nlohmann::ordered_json::array();
  for (const auto& [job, state, missing_copies] : jobs) {
    auto& entry = list.emplace_back(nlohmann::ordered_json{{"name", job.name},
                                                           {"state", state},
                                                           {"checkpoints", job.checkpoints},
                                                           {"bytes", job.bytes},
                                                           {"replicas", job.replicas}});
    if (job.current_step >= 0) entry["current_step"] = job.current_step;
    if (missing_copies) entry["missing_copies"] = *missing_copies;
    if (!job.moved_to.empty()) entry["moved_to"] = job.moved_to;
    if (job.checkpoints == 0) continue;
    entry.update({{"step", job.step}, {"time_ms", job.time_ms}, {"shards", job.shards}});
  }
  fmt::print("{}\n", list.dump(2, ' ', true, nlohmann::json::error_handler_t::replace));
}

void print_job_table(const std::vector<ListedJob>& jobs) {
  constexpr std::string_view kRow = "{:8} {:>10}  {:19}  {:>6}  {:>8}  {:>4}  {:>10}  {}\n";
  fmt::print(kRow, "STATE", "STEP", "SAVED", "SHARDS", "REPLICAS", "KEPT", "SIZE", "JOB");
  for (const auto& [job, state, missing_copies] : jobs) {
    const auto known = [saved = job.checkpoints > 0](const std::string& text) {
      return saved ? text : "-";
    };
    fmt::print(
        kRow, state,
        job.current_step >= 0 ? std::to_string(job.current_step) : known(std::to_string(job.step)),
        known(local_time(job.time_ms)), known(std::to_string(job.shards)), job.replicas,
        job.checkpoints, format_bytes(job.bytes), printable(job.name));
    if (!job.moved_to.empty()) fmt::print("  it has moved to {}\n", printable(job.moved_to));
    if (missing_copies.value_or(0) > 0) {
      fmt::print("  its newest checkpoint lacks {} of its {} copies of parts here\n",
                 *missing_copies, job.shards * job.replicas);
    }
  }
}

}  // namespace

void stop_jobs(const JobSource& source, const std::vector<std::string>& names) {
  servers_to_ask(source.servers, "--servers");  // For its error: this command takes no folders.
  const JobSurvey survey(source);
  for (const std::string& name : names) {
    const auto found = survey.jobs().find(name);
    const bool is_known = found != survey.jobs().end();
    if (!survey.absences().empty() && (!is_known || found->second.replicas == 1))
      throw_typed(survey.absences().front());
    if (!is_known) throw no_such_job(name);
    if (JobSurvey::has_moved(found->second)) {
      throw DataError(fmt::format("job {} has moved to {}, so give that list as --servers.",
                                  quote(name), printable(found->second.moved_to)));
    }
  }
  warn_of_absences(survey);
  for (const std::string& name : names) stop_job(source, survey, name);
}

void list_jobs(const JobSource& source, bool as_json) {
  const JobSurvey survey(source);
  warn_of_absences(survey);
  // Whether a job is running cannot be told from its files.
  const char* at_rest = source.data_dirs.empty() ? "idle" : "stored";
  std::vector<ListedJob> jobs;
  std::vector<std::string> left_out;
  for (const auto& [name, job] : survey.jobs()) {
    if (JobSurvey::has_moved(job)) {
      jobs.push_back({job, "moved", std::nullopt});
    } else if (job.replicas > 1 || survey.absences().empty()) {
      jobs.push_back({job, job.running ? "running" : at_rest, survey.missing_copies(job)});
    } else {
      left_out.push_back(quote(name));
    }
  }
  as_json ? print_jobs_as_json(jobs) : print_job_table(jobs);
  if (left_out.empty()) return;
  throw UnavailableError(fmt::format("{} So these jobs without replicas are left out: {}.",
                                     survey.absences().front().what(), fmt::join(left_out, ", ")));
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
