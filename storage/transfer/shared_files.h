#pragma once

#include <filesystem>
#include <optional>

#include "common/wire/message.h"
#include "storage/checkpoint/job_folder.h"

namespace shardstep {

/// What a server lets a client read of its data folder: the parts and marks of checkpoints, and
/// nothing else, whatever names the client gives. Every call throws DataError or ProtocolError.
class SharedFiles {
 public:
  /// `env` is as for JobFolder.
  SharedFiles(std::filesystem::path data_dir, rocksdb::Env* env)
      : data_dir_(std::move(data_dir)), env_(env) {}

  msg::Files list(const msg::ListFiles& request) const;
  /// Nothing if there is no such part.
  std::optional<Bytes> read(const msg::ReadFile& request) const;

 private:
  std::optional<JobFolder> find(const std::string& folder) const;

  std::filesystem::path data_dir_;
  rocksdb::Env* env_;
};

}  // namespace shardstep
