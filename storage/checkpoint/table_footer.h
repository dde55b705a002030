#pragma once

#include <filesystem>
#include <optional>
#include <string_view>

#include <rocksdb/env.h>

namespace shardstep {

/// What is wrong with the end of a table file written with table_options(), if anything. Throws
/// IoError if the file cannot be read.
///
/// It must pass before RocksDB opens the file. RocksDB believes the lengths in the footer, and
/// parses the properties before it looks at their checksum, so one flipped bit can abort it.
std::optional<std::string_view> footer_fault(rocksdb::Env& env, const std::filesystem::path& path);

}  // namespace shardstep
