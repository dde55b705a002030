#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <vector>
#include "storage/transfer/remote_folders.h"

// The commands of shardstep-ckpt. Each prints its report and returns the exit code.

namespace shardstep::ckpt {

using Paths = std::vector<std::filesystem::path>;

/// Which checkpoint is meant. The default is the newest of the only job.
struct Selection {
  Paths paths;
  std::optional<std::string> job;
  std::optional<uint64_t> step;
  /// In place of `paths`, if it is not null.
  std::shared_ptr<const RemoteFolders> servers;
};

struct Options {
  Selection selection;
  bool json = false;
  /// For diff and export.
  bool optimizer = false;
  /// For export: the moving average in place of the weights.
  bool ema = false;

  // For show.
  std::optional<std::string> tensor;
  size_t values = 16;
  size_t bins = 10;

  // For diff. What `against` leaves out is as in `selection`, apart from the step.
  Selection against;
  double atol = 0;
  double rtol = 0;
  bool ignore_dtype = false;

  /// The safetensors file of export and import.
  std::filesystem::path file;
  // For import and reshard.
  std::optional<uint32_t> shards;
  Paths out;
};

int list(const Options& options);
int show(const Options& options);
int verify(const Options& options);
int diff(const Options& options);
int export_file(const Options& options);
int import_file(const Options& options);
int reshard(const Options& options);

}  // namespace shardstep::ckpt
