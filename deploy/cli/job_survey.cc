#include "deploy/cli/job_survey.h"

#include <algorithm>

#include <fmt/format.h>

#include "common/base/text.h"
#include "storage/checkpoint/catalog.h"
#include "storage/checkpoint/job_record.h"
#include "storage/transfer/remote_folders.h"

namespace shardstep {
namespace {

/// By job. Where the folders disagree, the record of the latest move and run counts, and of those
/// one that says that the job has left.
JobRecords latest_records(const std::vector<std::filesystem::path>& data_dirs) {
  const auto order = [](const JobRecord& record) {
    return std::tuple(record.generation, record.term, record.place < 0);
  };
  JobRecords latest;
  for (const std::filesystem::path& data_dir : data_dirs) {
    for (const JobFolder& folder : JobFolder::all_in(data_dir)) {
      try {
        const std::optional<JobRecord> record = find_record(folder);
        if (!record) continue;
        JobRecord& known = latest.try_emplace(record->job, *record).first->second;
        if (order(*record) > order(known)) known = *record;
      } catch (const DataError& error) {
        warn_of_jobs(error.what());
      }
    }
  }
  return latest;
}

std::vector<msg::JobInfo> stored_jobs(const std::vector<std::filesystem::path>& data_dirs) {
  std::vector<msg::JobInfo> jobs = describe_jobs(data_dirs);
  add_records(jobs, latest_records(data_dirs));
  return jobs;
}

uint32_t copies_short(const StoredJob& job, uint32_t replicas) {
  const StoredCheckpoint* newest = job.newest();
  if (newest == nullptr) return 0;
  uint32_t missing = 0;
  for (const uint32_t copies : newest->copies()) missing += replicas - std::min(copies, replicas);
  return missing;
}

}  // namespace

void warn_of_jobs(const std::string& text) {
  fmt::print(stderr, "shardstep: {}\n", printable(text));
}

std::vector<Address> servers_of(const JobSource& source) {
  return servers_to_ask(source.servers, "--servers or --data-dir");
}

std::vector<std::filesystem::path> folders_of(const JobSource& source) {
  return find_data_dirs(
      std::vector<std::filesystem::path>(source.data_dirs.begin(), source.data_dirs.end()),
      warn_of_jobs);
}

std::vector<msg::JobInfo> jobs_in(const std::filesystem::path& folder) {
  return stored_jobs({folder});
}

JobSurvey::JobSurvey(const JobSource& source) : source_(source) {
  if (!source.data_dirs.empty()) {
    folders_ = folders_of(source);
    add(stored_jobs(folders_));
    return;
  }
  attendance_ = reach_majority(servers_of(source), source.access, [this](ServerConnection& server) {
    add(server.ask<msg::Jobs>(msg::ListJobs{}).jobs);
  });
  const bool has_replicas =
      std::ranges::any_of(jobs_, [](const auto& entry) { return entry.second.replicas > 1; });
  if (!absences().empty() && !has_replicas) throw_typed(absences().front());
}

void JobSurvey::add(const std::vector<msg::JobInfo>& list) {
  const auto recency = [](const msg::JobInfo& job) {
    return std::tuple(job.time_ms, job.checkpoints > 0, job.running, job.checkpoints);
  };
  for (const msg::JobInfo& seen : list) {
    if (!seen.read_error.empty()) warn_of_jobs(seen.read_error);
    msg::JobInfo& job = jobs_[seen.name];
    const msg::JobInfo before = job;
    if (recency(seen) >= recency(job)) job = seen;
    job.running = before.running || seen.running;
    job.current_step = std::max(before.current_step, seen.current_step);
    job.bytes = before.bytes + seen.bytes;
    job.moved_to = seen.moved_to.empty() ? before.moved_to : seen.moved_to;
  }
}

std::optional<uint32_t> JobSurvey::missing_copies(const msg::JobInfo& job) const {
  if (job.replicas == 1 || job.running || job.checkpoints == 0) return std::nullopt;
  if (!folders_.empty()) return copies_short(find_job(folders_, job.name), job.replicas);
  const RemoteFolders remote(servers(), source_.access);
  return copies_short(find_job(remote.data_dirs(), job.name, remote.env()), job.replicas);
}

}  // namespace shardstep
