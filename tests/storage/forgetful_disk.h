#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <string>

#include <rocksdb/env.h>

namespace shardstep {

/// Passes file operations under one folder on to the real disk, and keeps track of what a power cut
/// would leave: a file's bytes once it is synced, and a name once its folder is.
class ForgetfulDisk {
 public:
  /// Each file's contents, by its path from the root.
  using Image = std::map<std::filesystem::path, std::string>;

  /// What is in `root` now counts as synced.
  explicit ForgetfulDisk(const std::filesystem::path& root);
  ~ForgetfulDisk();

  rocksdb::Env* env() const { return env_.get(); }

  /// Calls `hook` after each operation that changes or syncs something.
  void after_each_operation(std::function<void()> hook);
  /// Plants a bug: syncs of these paths do nothing.
  void ignore_syncs(std::function<bool(const std::filesystem::path&)> of_path);
  /// Writes fail as on a full disk once this many more bytes are written.
  void set_free_bytes(uint64_t bytes);

  /// What is left after a crash now. `survives` is asked about each change that is not synced.
  Image crash(const std::function<bool()>& survives) const;
  static void write_image(const Image& image, const std::filesystem::path& root);

 private:
  class Files;
  std::shared_ptr<Files> files_;
  std::unique_ptr<rocksdb::Env> env_;
};

}  // namespace shardstep
