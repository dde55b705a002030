#include "storage/checkpoint/catalog.h"

#include <algorithm>
#include <map>
#include <numeric>
#include <set>

#include <fmt/format.h>

#include "common/base/text.h"
#include "storage/checkpoint/part.h"

namespace shardstep {
namespace {

namespace fs = std::filesystem;

using Warn = std::function<void(const std::string&)>;

/// Throws IoError if it cannot tell.
bool is_data_dir(const fs::path& path) {
  std::error_code error;
  if (exists(symlink_status(path / "server.json", error))) return true;
  const fs::file_status jobs = status(path / "jobs", error);
  if (status_known(jobs)) return is_directory(jobs);
  throw IoError(
      fmt::format("cannot read the folder {}: {}.", quote(path.string()), error.message()));
}

/// `path` and the folders in it, as far as they are data folders.
std::vector<fs::path> data_dirs_at(const fs::path& path, const Warn& warn) {
  std::vector<fs::path> found;
  if (is_data_dir(path)) found.push_back(path);
  std::vector<std::string> closed;
  std::error_code error;
  for (fs::directory_iterator entry(path, error), end; !error && entry != end;
       entry.increment(error)) {
    const std::string name = entry->path().filename();
    try {
      if (is_data_dir(entry->path())) found.push_back(entry->path());
    } catch (const IoError& failure) {
      if (name.starts_with("server-")) throw;
      if (name != "lost+found") closed.emplace_back(failure.what());
    }
  }
  if (error) {
    throw IoError(
        fmt::format("cannot read the folder {}: {}.", quote(path.string()), error.message()));
  }
  if (found.empty() && !closed.empty()) throw IoError(closed.front());
  for (const std::string& failure : closed) {
    if (warn) warn(failure + " Any checkpoints in it are left out.");
  }
  if (found.empty()) {
    throw DataError(
        fmt::format("{} is not a server's data folder, and has none in it.", quote(path.string())));
  }
  // By length first, which puts server-9 before server-10.
  std::sort(found.begin(), found.end(), [](const fs::path& a, const fs::path& b) {
    return std::pair(a.native().size(), a.native()) < std::pair(b.native().size(), b.native());
  });
  return found;
}

/// Those of which there is a part, in any checkpoint of that many shards.
std::vector<uint32_t> shards_held(const StoredJob& job, uint32_t shards) {
  std::set<uint32_t> held;
  for (const StoredCheckpoint& checkpoint : job.checkpoints) {
    if (checkpoint.name.shards != shards) continue;
    for (const StoredCheckpoint::Part& part : checkpoint.parts) held.insert(part.shard);
  }
  return {held.begin(), held.end()};
}

/// Each server prunes by itself, and removes its mark before its parts. So pruning explains a
/// missing part only if some server's mark is gone, and no mark is left without a part.
bool may_be_pruned(const StoredCheckpoint& checkpoint) {
  std::set<fs::path> holders;
  for (const StoredCheckpoint::Part& part : checkpoint.parts) holders.insert(part.folder.path());
  return checkpoint.marks < checkpoint.name.shards && checkpoint.marks <= holders.size();
}

}  // namespace

std::vector<fs::path> find_data_dirs(std::span<const fs::path> paths, const Warn& warn) {
  std::vector<fs::path> data_dirs;
  std::set<fs::path> seen;
  for (const fs::path& path : paths) {
    for (const fs::path& found : data_dirs_at(path, warn)) {
      std::error_code error;
      const fs::path real = canonical(found, error);
      if (seen.insert(error ? found : real).second) data_dirs.push_back(found);
    }
  }
  return data_dirs;
}

fs::path server_dir(const fs::path& parent, uint32_t shard) {
  return parent / fmt::format("server-{}", shard);
}

uint64_t StoredCheckpoint::bytes() const {
  // The largest, as another may have been cut short.
  std::vector<uint64_t> largest(name.shards);
  for (const Part& part : parts) largest[part.shard] = std::max(largest[part.shard], part.bytes);
  return std::accumulate(largest.begin(), largest.end(), uint64_t{0});
}

std::vector<uint32_t> StoredCheckpoint::copies() const {
  std::vector<uint32_t> counts(name.shards);
  for (const Part& part : parts) ++counts[part.shard];
  return counts;
}

std::vector<uint32_t> StoredCheckpoint::missing_shards() const {
  const std::vector<uint32_t> counts = copies();
  std::vector<uint32_t> missing;
  for (uint32_t shard = 0; shard < name.shards; ++shard) {
    if (counts[shard] == 0) missing.push_back(shard);
  }
  return missing;
}

StoredCheckpoint::Headers StoredCheckpoint::read_headers() const {
  Headers headers;
  for (const Part& part : parts) {
    try {
      const PartReader reader(part.folder, name, part.shard, PartReader::States::kSkip);
      if (headers.job) continue;
      headers.job = reader.header().spec.name;
      headers.time_ms = reader.header().time_ms;
      headers.job_id = reader.header().job_id;
    } catch (const IoError& error) {
      if (!headers.read_error) headers.read_error = error.what();
    } catch (const DataError&) {
      continue;
    }
  }
  return headers;
}

StoredJob::StoredJob(std::vector<JobFolder> job_folders) : folders(std::move(job_folders)) {
  std::map<CheckpointName, StoredCheckpoint, std::greater<>> by_name;
  const auto entry = [&](const CheckpointName& name) -> StoredCheckpoint& {
    return by_name.try_emplace(name, StoredCheckpoint{name}).first->second;
  };
  for (const JobFolder& folder : folders) {
    const JobFolder::Listing listing = folder.list();
    for (const CheckpointName& name : listing.marks) ++entry(name).marks;
    for (const JobFolder::Part& part : listing.parts) {
      entry(part.name).parts.push_back({folder, part.shard, part.bytes});
    }
  }
  std::optional<uint64_t> newest_marked;
  for (auto& [key, checkpoint] : by_name) {
    std::stable_sort(checkpoint.parts.begin(), checkpoint.parts.end(),
                     [](const auto& a, const auto& b) { return a.shard < b.shard; });
    const CheckpointName& name = checkpoint.name;
    const bool replaced = newest_marked && *newest_marked > name.serial;
    if (checkpoint.marks == 0) {
      checkpoint.status = replaced ? StoredCheckpoint::Status::kPartlyPruned
                                   : StoredCheckpoint::Status::kUnfinished;
    } else if (checkpoint.missing_shards().empty()) {
      checkpoint.status = StoredCheckpoint::Status::kComplete;
    } else {
      const bool pruned = replaced && may_be_pruned(checkpoint);
      checkpoint.status = pruned ? StoredCheckpoint::Status::kPartlyPruned
                                 : StoredCheckpoint::Status::kMissingShards;
    }
    if (checkpoint.marks > 0 && !newest_marked) newest_marked = name.serial;
    checkpoints.push_back(std::move(checkpoint));
  }
}

std::optional<std::string> StoredJob::name() const {
  for (const JobFolder& folder : folders) {
    if (auto found = folder.job_name()) return found;
  }
  return std::nullopt;
}

std::string StoredJob::shown_name() const {
  return name().value_or(placeholder_name(folders.at(0)));
}

const StoredCheckpoint* StoredJob::find(const CheckpointName& name) const {
  const auto found =
      std::partition_point(checkpoints.begin(), checkpoints.end(),
                           [&](const StoredCheckpoint& each) { return each.name > name; });
  return found != checkpoints.end() && found->name == name ? &*found : nullptr;
}

const StoredCheckpoint* StoredJob::newest(std::optional<uint64_t> step) const {
  const StoredCheckpoint* best = nullptr;
  for (const StoredCheckpoint& checkpoint : checkpoints) {
    if (!checkpoint.retained() || (step && checkpoint.name.step != *step)) continue;
    // While a job is resharded, two have the same serial.
    if (best == nullptr || (!best->complete() && checkpoint.name.serial == best->name.serial)) {
      best = &checkpoint;
    }
  }
  return best;
}

StoredJob find_job(std::span<const fs::path> data_dirs, const std::string& job, rocksdb::Env* env) {
  std::vector<JobFolder> folders;
  for (const fs::path& data_dir : data_dirs) folders.emplace_back(data_dir, job, env);
  return StoredJob(std::move(folders));
}

std::vector<StoredJob> find_jobs(std::span<const fs::path> data_dirs, rocksdb::Env* env) {
  std::map<fs::path, std::vector<JobFolder>> by_hash;
  for (const fs::path& data_dir : data_dirs) {
    for (const JobFolder& folder : JobFolder::all_in(data_dir, env)) {
      by_hash[folder.path().filename()].push_back(folder);
    }
  }
  std::vector<StoredJob> jobs;
  jobs.reserve(by_hash.size());
  for (auto& [hash, folders] : by_hash) jobs.emplace_back(std::move(folders));
  return jobs;
}

std::string placeholder_name(const JobFolder& folder) {
  return fmt::format("[{}]", folder.path().filename().string());
}

std::vector<msg::JobInfo> describe_jobs(const std::vector<std::filesystem::path>& data_dirs) {
  std::vector<msg::JobInfo> list;
  for (const StoredJob& job : find_jobs(data_dirs)) {
    if (job.checkpoints.empty()) continue;
    msg::JobInfo& info = list.emplace_back();
    info.name = job.shown_name();
    for (const StoredCheckpoint& checkpoint : job.checkpoints) {
      for (const StoredCheckpoint::Part& part : checkpoint.parts) info.bytes += part.bytes;
      // One folder cannot tell another's part from a pruned one, but its own mark is pruned first.
      if (data_dirs.size() == 1 ? checkpoint.marks > 0 : checkpoint.retained()) ++info.checkpoints;
    }
    const StoredCheckpoint& newest =
        job.newest() != nullptr ? *job.newest() : job.checkpoints.front();
    const StoredCheckpoint::Headers headers = newest.read_headers();
    info.shards = newest.name.shards;
    info.held = shards_held(job, info.shards);
    info.job_id = headers.job_id;
    info.read_error = headers.read_error.value_or("");
    if (!newest.retained()) continue;
    info.step = newest.name.step;
    info.time_ms = headers.time_ms.value_or(0);
  }
  return list;
}

UnavailableError still_running(const std::string& name) {
  return UnavailableError("job " + quote(name) + " is running. Stop its workers first.");
}

}  // namespace shardstep
