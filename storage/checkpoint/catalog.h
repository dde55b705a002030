#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "common/wire/message.h"
#include "storage/checkpoint/job_folder.h"

// What a set of data folders holds. Nothing here takes a lock, so beside a live server a listing
// may be out of date as soon as it is made. Every call throws DataError.

namespace shardstep {

/// Each path is a data folder or the folder above some. The result has each data folder once.
/// `warn` hears of each folder that is left out because it cannot be entered.
std::vector<std::filesystem::path> find_data_dirs(
    std::span<const std::filesystem::path> paths,
    const std::function<void(const std::string&)>& warn = nullptr);

/// The data folder that `shardstep run` gives to a server.
std::filesystem::path server_dir(const std::filesystem::path& parent, uint32_t shard);

/// The files of one checkpoint, from all data folders.
struct StoredCheckpoint {
  enum class Status {
    /// It has a mark and every part.
    kComplete,
    /// It has no mark: it is being written, or its writer died.
    kUnfinished,
    /// A newer one has replaced it, and some of its files are gone.
    kPartlyPruned,
    /// It has a mark, and a part is not in these folders.
    kMissingShards,
  };
  struct Part {
    JobFolder folder;
    uint32_t shard = 0;
    uint64_t bytes = 0;
  };

  struct Headers {
    /// From the first part whose header can be read.
    std::optional<std::string> job;
    std::optional<int64_t> time_ms;
    uint64_t job_id = 0;
    /// The first IoError's text, if a part gave one.
    std::optional<std::string> read_error;
  };

  CheckpointName name;
  Status status = Status::kUnfinished;
  size_t marks = 0;
  /// By shard. Replicas, and copies of a data folder, give a shard more than one.
  std::vector<Part> parts;

  bool complete() const { return status == Status::kComplete; }
  /// It was reported durable, and has not been pruned.
  bool retained() const { return complete() || status == Status::kMissingShards; }
  /// Of one copy of each part.
  uint64_t bytes() const;
  /// By shard: how many of the folders have its part.
  std::vector<uint32_t> copies() const;
  std::vector<uint32_t> missing_shards() const;
  /// Opens every part. It does not throw.
  Headers read_headers() const;
};

/// One job's checkpoints, from all data folders.
struct StoredJob {
  /// Lists `job_folders`, which are of one job.
  explicit StoredJob(std::vector<JobFolder> job_folders);

  /// Nothing if no header can be read.
  std::optional<std::string> name() const;
  /// name(), or else placeholder_name().
  std::string shown_name() const;
  /// May be null.
  const StoredCheckpoint* find(const CheckpointName& name) const;
  /// The newest retained checkpoint, of `step` if that is given. May be null.
  const StoredCheckpoint* newest(std::optional<uint64_t> step = {}) const;

  std::vector<JobFolder> folders;
  /// The highest serial first.
  std::vector<StoredCheckpoint> checkpoints;
};

/// It has no checkpoints if there is no such job.
StoredJob find_job(std::span<const std::filesystem::path> data_dirs, const std::string& job,
                   rocksdb::Env* env = nullptr);

/// Every job that has a folder, which may hold no checkpoint.
std::vector<StoredJob> find_jobs(std::span<const std::filesystem::path> data_dirs,
                                 rocksdb::Env* env = nullptr);

/// What a listing calls a job if no header can be read: the name of its folder, in brackets.
std::string placeholder_name(const JobFolder& folder);

/// The jobs that have files in some data folders, which need not be all of a cluster's.
std::vector<msg::JobInfo> describe_jobs(const std::vector<std::filesystem::path>& data_dirs);

/// The refusal to delete a job that is `in_use`.
UnavailableError still_running(const std::string& name);

}  // namespace shardstep
