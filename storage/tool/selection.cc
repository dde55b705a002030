#include "storage/tool/selection.h"

#include <algorithm>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "common/base/text.h"
#include "common/net/server_connection.h"
#include "storage/tool/report.h"
#include "storage/transfer/remote_folders.h"

namespace shardstep::ckpt {
namespace {

/// Lists again if nothing is complete. Folders are read one after the other, so a server that saves
/// and prunes in between can hide every checkpoint.
StoredJob settled(StoredJob job) {
  for (int attempt = 0; attempt < kAttempts; ++attempt) {
    const StoredCheckpoint* newest = job.newest();
    if (newest != nullptr && newest->complete()) break;
    StoredJob now(job.folders);
    const auto changed = [&](const StoredCheckpoint& each) { return has_changed(each, now); };
    const bool stale = std::any_of(job.checkpoints.begin(), job.checkpoints.end(), changed);
    job = std::move(now);
    if (!stale) break;
  }
  return job;
}

std::vector<NamedJob> all_jobs(const Paths& data_dirs, rocksdb::Env* env) {
  std::vector<NamedJob> jobs;
  for (StoredJob& listed : find_jobs(data_dirs, env)) {
    StoredJob job = settled(std::move(listed));
    if (!job.checkpoints.empty()) jobs.push_back({job.shown_name(), std::move(job)});
  }
  std::sort(jobs.begin(), jobs.end(), [](const auto& a, const auto& b) { return a.name < b.name; });
  return jobs;
}

std::string names_of(const std::vector<NamedJob>& jobs) {
  std::vector<std::string> names;
  names.reserve(jobs.size());
  for (const NamedJob& job : jobs) names.push_back(quote(job.name));
  return fmt::to_string(fmt::join(names, ", "));
}

std::string place_of(const Selection& selection) {
  if (selection.servers) return "these servers' folders";
  return selection.paths.size() == 1 ? quote(selection.paths.front().string()) : "these folders";
}

}  // namespace

void select_servers(Selection& selection, const std::vector<Address>& servers,
                    const Access& access) {
  const auto [present, absences] = reach_majority(servers, access);
  selection.servers = std::make_shared<RemoteFolders>(present, access);
  if (absences.empty()) return;
  try {
    open_checkpoint(selection);
  } catch (const DataError&) {
    throw_typed(absences.front());
  }
  for (const Error& absence : absences)
    warn(fmt::format("{} The other servers have the whole checkpoint.", absence.what()));
}

std::vector<NamedJob> select_jobs(const Selection& selection) {
  const Paths data_dirs =
      selection.servers ? selection.servers->data_dirs() : find_data_dirs(selection.paths, say);
  rocksdb::Env* env = selection.servers ? selection.servers->env() : nullptr;
  if (!selection.job) return all_jobs(data_dirs, env);
  StoredJob job = settled(find_job(data_dirs, *selection.job, env));
  if (job.checkpoints.empty()) {
    const std::vector<NamedJob> others = all_jobs(data_dirs, env);
    throw DataError(fmt::format("there is no job {} in {}{}.", quote(*selection.job),
                                place_of(selection),
                                others.empty() ? "" : ", only " + names_of(others)));
  }
  return {{*selection.job, std::move(job)}};
}

NamedJob select_job(const Selection& selection) {
  std::vector<NamedJob> jobs = select_jobs(selection);
  if (jobs.empty()) throw DataError(fmt::format("there is no job in {}.", place_of(selection)));
  if (jobs.size() > 1) {
    throw UsageError(fmt::format("there are {} jobs in {}: {}. Choose one with --job.", jobs.size(),
                                 place_of(selection), names_of(jobs)));
  }
  return std::move(jobs.front());
}

const StoredCheckpoint& select_checkpoint(const NamedJob& job, std::optional<uint64_t> step) {
  if (const StoredCheckpoint* found = job.stored.newest(step)) return *found;
  std::vector<uint64_t> steps;
  for (const StoredCheckpoint& checkpoint : job.stored.checkpoints) {
    if (checkpoint.complete()) steps.push_back(checkpoint.name.step);
  }
  std::reverse(steps.begin(), steps.end());
  throw DataError(fmt::format("job {} has no complete checkpoint{}{}{}.", quote(job.name),
                              step ? fmt::format(" at step {}", *step) : "",
                              steps.empty() ? "" : ", only at ", fmt::join(steps, ", ")));
}

bool has_changed(const StoredCheckpoint& checkpoint, const StoredJob& now) {
  const StoredCheckpoint* same = now.find(checkpoint.name);
  return same == nullptr || same->status != checkpoint.status || same->marks != checkpoint.marks ||
         same->missing_shards() != checkpoint.missing_shards();
}

std::shared_ptr<const CheckpointReader> open_checkpoint(
    const Selection& selection,
    const std::function<void(const std::shared_ptr<const CheckpointReader>&)>& read) {
  for (int attempt = 1;; ++attempt) {
    const NamedJob job = select_job(selection);
    const StoredCheckpoint& stored = select_checkpoint(job, selection.step);
    try {
      auto checkpoint = std::make_shared<const CheckpointReader>(stored, warn);
      if (read) read(checkpoint);
      return checkpoint;
    } catch (const DataError&) {
      if (attempt == kAttempts || !has_changed(stored, StoredJob(job.stored.folders))) throw;
    }
  }
}

}  // namespace shardstep::ckpt
