#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "storage/checkpoint/catalog.h"
#include "storage/files/data_dir.h"
#include "storage/tool/commands.h"

namespace shardstep::ckpt {

/// The data folders that are to get a new job, locked for as long as this lives.
class DestinationFolders {
 public:
  /// `paths` are data folders in shard order, or one folder that is to hold server-0, server-1 and
  /// so on. Makes those that are missing. Throws UsageError if the job is there already, and
  /// UnavailableError if a server is running on one of them.
  DestinationFolders(const Paths& paths, std::optional<uint32_t> shards, const std::string& job);

  /// One for each shard.
  std::span<const JobFolder> folders() const { return folders_; }
  const Paths& data_dirs() const { return data_dirs_; }
  void mark(const CheckpointName& name) const;

 private:
  Paths data_dirs_;
  std::vector<DataDir> locks_;
  std::vector<JobFolder> folders_;
};

}  // namespace shardstep::ckpt
