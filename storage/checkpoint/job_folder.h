#pragma once

#include <compare>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

namespace rocksdb {
class Env;
}

namespace shardstep {

/// What the file names of a checkpoint say. Serials rise within a job, also when steps do not. A
/// resharded copy has the serial and step of its original.
struct CheckpointName {
  uint64_t serial = 0;
  uint64_t step = 0;
  uint32_t shards = 0;
  /// The newer is the greater.
  auto operator<=>(const CheckpointName&) const = default;
};

/// One job's files in one server's data folder. Files are written once, under a temporary name, and
/// are never changed, so readers need no lock. Only the holder of the DataDir may write.
///
/// A checkpoint is one part for each shard. It exists once it has a mark, an empty file that is
/// made only when every part is durable. Every call throws DataError, naming the file.
class JobFolder {
 public:
  struct Part {
    CheckpointName name;
    uint32_t shard = 0;
    uint64_t bytes = 0;
  };
  /// Both lists have the highest serial first.
  struct Listing {
    std::vector<CheckpointName> marks;
    std::vector<Part> parts;
  };

  /// The folder is named by a hash of `job`, and need not exist. All I/O goes through `env`, if
  /// one is given.
  JobFolder(const std::filesystem::path& data_dir, const std::string& job,
            rocksdb::Env* env = nullptr);
  /// Those of every job in a data folder.
  static std::vector<JobFolder> all_in(const std::filesystem::path& data_dir,
                                       rocksdb::Env* env = nullptr);

  const std::filesystem::path& path() const { return path_; }
  rocksdb::Env& env() const { return *env_; }
  bool belongs_to(const std::string& job) const;
  std::filesystem::path part_path(const CheckpointName& name, uint32_t shard) const;
  std::filesystem::path mark_path(const CheckpointName& name) const;
  /// Whether part_path() could end in this.
  static bool is_part_file(std::string_view file);
  /// The part's name while it is being written.
  std::filesystem::path partial_path(const CheckpointName& name, uint32_t shard) const;

  Listing list() const;
  /// From the newest part whose header can be read.
  std::optional<std::string> job_name() const;

  /// Makes the folder if it is missing. Returns once the mark is durable.
  void mark(const CheckpointName& name) const;
  /// Returns once the mark, if there is one, is durably gone.
  void unmark(const CheckpointName& name) const;
  /// Removes, durably, the marks that are not in `keep` and have a serial of at most `newest`.
  void unmark_others(std::span<const CheckpointName> keep, uint64_t newest) const;
  /// As unmark_others(), and then removes those parts and what interrupted writers left. A
  /// writer with a serial above `newest` is not disturbed.
  void prune(std::span<const CheckpointName> keep, uint64_t newest) const;
  /// After a crash the folder is either whole or gone. Returns false if there was none.
  bool remove() const;

 private:
  JobFolder(std::filesystem::path path, rocksdb::Env& env) : path_(std::move(path)), env_(&env) {}

  std::filesystem::path path_;
  rocksdb::Env* env_;
};

}  // namespace shardstep
