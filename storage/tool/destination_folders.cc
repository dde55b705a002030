#include "storage/tool/destination_folders.h"

#include <set>

#include <fmt/format.h>

#include "common/base/text.h"
#include "shardstep/error.h"
#include "storage/checkpoint/job_record.h"
#include "storage/checkpoint/reshard.h"
#include "storage/tool/report.h"

namespace shardstep::ckpt {
namespace {

/// Parts without a mark are what an interrupted writer left, and do not count.
void refuse_existing(const Paths& data_dirs, const std::string& job) {
  for (const std::filesystem::path& data_dir : data_dirs) {
    if (JobFolder(data_dir, job).list().marks.empty()) continue;
    throw UsageError(
        fmt::format("{} already has a job {}. Use another name or folder, or remove "
                    "that job with `shardstep jobs delete`.",
                    quote(data_dir.string()), quote(job)));
  }
}

void refuse_repeats(const Paths& data_dirs) {
  std::set<std::filesystem::path> seen;
  for (const std::filesystem::path& data_dir : data_dirs) {
    std::error_code error;
    if (seen.insert(weakly_canonical(absolute(data_dir), error) / "").second || error) continue;
    throw UsageError(fmt::format("{} is given twice, and each shard needs a folder of its own.",
                                 quote(data_dir.string())));
  }
}

}  // namespace

DestinationFolders::DestinationFolders(const Paths& paths, std::optional<uint32_t> shards,
                                       const std::string& job) {
  for (const std::filesystem::path& path : paths) {
    if (path.empty()) throw UsageError("a folder's name is empty.");
  }
  Paths neighbours;
  if (std::error_code ignored; paths.size() == 1 && !exists(paths[0] / "server.json", ignored)) {
    neighbours = server_dirs_in(paths[0]);
    const size_t count = shards.value_or(std::max<size_t>(neighbours.size(), 1));
    for (uint32_t i = 0; i < count; ++i) data_dirs_.push_back(server_dir(paths[0], i));
  } else if (shards.value_or(paths.size()) == paths.size()) {
    data_dirs_ = paths;
  } else {
    throw UsageError(fmt::format(
        "--shards is {}, with {}. Give a data folder for each shard, or the folder above them.",
        *shards, counted(paths.size(), "data folder")));
  }
  refuse_repeats(data_dirs_);
  refuse_existing(neighbours, job);
  for (const std::filesystem::path& data_dir : data_dirs_) {
    locks_.emplace_back(data_dir);
    folders_.emplace_back(data_dir, job);
  }
  refuse_existing(data_dirs_, job);
  // That of a job which has moved away would send this one's workers after it.
  for (const JobFolder& folder : folders_) remove_record(folder);
}

void DestinationFolders::mark(const CheckpointName& name) const {
  for (const JobFolder& folder : folders_) folder.mark(name);
}

}  // namespace shardstep::ckpt
