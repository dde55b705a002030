#pragma once

#include <filesystem>
#include <span>
#include <string_view>

#include "common/memory/bytes.h"
#include "common/os/posix.h"

namespace shardstep {

/// Maps a whole file. Writes to the result stay private. Throws DataError, naming the file.
Bytes map_file(const std::filesystem::path& path);

/// Reads a file piece by piece. Throws DataError, naming the file.
class InputFile {
 public:
  explicit InputFile(std::filesystem::path path);

  /// The result is aligned for any scalar.
  Bytes read(uint64_t offset, size_t size) const;

 private:
  std::filesystem::path path_;
  Descriptor file_;
};

/// New contents for a file, written in any order. After a crash `path` has either its old contents
/// or all of the new, and without commit() it keeps the old. Throws DataError, naming the file.
class FileReplacement {
 public:
  explicit FileReplacement(std::filesystem::path path);
  ~FileReplacement();

  void write(uint64_t offset, std::string_view bytes) const;
  void commit() const;

 private:
  std::filesystem::path path_;
  std::filesystem::path partial_;
  Descriptor file_;
};

/// Writes `pieces` in order. After a crash `path` has either its old contents or all of the new.
/// Throws DataError, naming the file.
void replace_file(const std::filesystem::path& path, std::span<const std::string_view> pieces);

}  // namespace shardstep
