#pragma once

#include <filesystem>
#include <span>
#include <string_view>

#include "common/bytes.h"

namespace shardstep {

/// Maps a whole file. Writes to the result stay private. Throws DataError, naming the file.
Bytes map_file(const std::filesystem::path& path);

/// Writes `pieces` in order. After a crash `path` has either its old contents or all of the new.
/// Throws DataError, naming the file.
void replace_file(const std::filesystem::path& path, std::span<const std::string_view> pieces);

}  // namespace shardstep
