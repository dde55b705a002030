#pragma once

#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include "storage/checkpoint/catalog.h"
#include "storage/checkpoint/part.h"
#include "tests/support.h"

namespace shardstep {

/// Everything in a checkpoint, whatever its shards.
struct Sample {
  /// Of every kind of tensor, with values that depend on `serial`. `elements` sizes the first.
  static Sample make(uint64_t serial, int64_t elements = 4096 + 5, const std::string& job = "job");
  /// Reads all parts with PartReader alone. Throws DataError.
  static Sample read(const StoredCheckpoint& stored);

  CheckpointName name(uint32_t shards) const {
    return {header.name.serial, header.name.step, shards};
  }
  /// Blocks of 4096 elements go to the shards in turn. Returns the part's size.
  uint64_t write_part(const JobFolder& folder, uint32_t shard, uint32_t shards) const;
  /// Writes and marks all parts.
  void save(const std::vector<JobFolder>& folders) const;

  bool operator==(const Sample& other) const;

  PartHeader header;
  /// By tensor and array.
  std::map<std::pair<uint32_t, int>, std::string> arrays;
  /// By tensor and id.
  std::map<std::pair<uint32_t, int64_t>, std::vector<float>> rows;
};

/// A job's folders in server-0, server-1 and so on.
std::vector<JobFolder> folders_in(const std::filesystem::path& parent, uint32_t shards,
                                  rocksdb::Env* env = nullptr, const std::string& job = "job");

/// A job as found in all server folders of `parent`.
StoredJob job_in(const std::filesystem::path& parent, const std::string& job = "job");

/// The names of the files in a folder, sorted.
std::vector<std::string> files_in(const std::filesystem::path& folder);

/// Flips the lowest bit of the first place in `file` that holds `bytes`.
void flip_bit_in(const std::filesystem::path& file, const std::string& bytes);

class InScratchFolder : public ::testing::Test {
 protected:
  InScratchFolder();
  ~InScratchFolder() override;

  const std::filesystem::path& root() const { return root_; }

 private:
  std::filesystem::path root_;
};

}  // namespace shardstep
