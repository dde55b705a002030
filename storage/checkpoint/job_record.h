#pragma once

#include <filesystem>
#include <functional>
#include <map>
#include <optional>
#include <string>

#include "common/job/shard_map.h"
#include "common/wire/message.h"
#include "storage/checkpoint/job_folder.h"

// The file servers.json in a job's folder. docs/reference/checkpoint-format.md has the format.
// Every call throws DataError, naming the file.

namespace shardstep {

/// By job.
using JobRecords = std::map<std::string, JobRecord>;

/// Nothing if the folder has none.
std::optional<JobRecord> find_record(const JobFolder& folder);

/// Those of every job in a data folder. `env` is as for JobFolder. If there is a `warn`, a damaged
/// one is left out and told to that.
JobRecords read_records(const std::filesystem::path& data_dir, rocksdb::Env* env = nullptr,
                        const std::function<void(const std::string&)>& warn = nullptr);

/// Enters `records` in a listing, to which a job that has moved away is added.
void add_records(std::vector<msg::JobInfo>& jobs, const JobRecords& records);

/// Returns once it is durable. After a crash the folder has this record or the one before.
void write_record(const JobFolder& folder, const JobRecord& record);

/// Makes the job one without replicas, on whichever servers have its parts.
void remove_record(const JobFolder& folder);

}  // namespace shardstep
