#pragma once

#include <cstdint>
#include <filesystem>

#include "common/os/posix.h"

namespace shardstep {

/// A server's own folder, locked for as long as this lives. Its server.json holds the format
/// version and the id by which workers tell servers apart, whatever names they know them by.
class DataDir {
 public:
  /// Makes the folder if it is missing. Throws DataError, or UnavailableError if it is in use.
  explicit DataDir(const std::filesystem::path& path);

  uint64_t server_id() const { return server_id_; }

 private:
  Descriptor lock_;
  uint64_t server_id_ = 0;
};

}  // namespace shardstep
