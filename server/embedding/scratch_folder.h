#pragma once

#include <filesystem>

#include "common/os/posix.h"

namespace shardstep {

/// A new folder inside `parent`, locked for as long as this lives and then removed, with `parent`
/// if that is left empty. So a restored job's rows can share `parent` with an older snapshot's.
class ScratchFolder {
 public:
  /// Throws DataError.
  explicit ScratchFolder(const std::filesystem::path& parent);
  ~ScratchFolder();

  const std::filesystem::path& path() const { return path_; }

  /// Removes what no living ScratchFolder holds in `parent`, as far as it can.
  static void wipe_leftovers(const std::filesystem::path& parent);

 private:
  std::filesystem::path path_;
  Descriptor lock_;
};

}  // namespace shardstep
