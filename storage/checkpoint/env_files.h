#pragma once

#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

#include <rocksdb/env.h>

// File operations through a rocksdb::Env, so that a test can lose what was not synced. Each throws
// IoError, naming the file.

namespace shardstep {

/// Throws "cannot `verb` `path`: reason" unless `status` is fine.
void require_ok(const rocksdb::Status& status, std::string_view verb,
                const std::filesystem::path& path);

/// A symbolic link that leads nowhere, as into a disk that is not mounted.
bool is_broken_link(const std::filesystem::path& path);

/// Sorted. A folder that does not exist has none.
std::vector<std::string> names_in(rocksdb::Env& env, const std::filesystem::path& folder);

/// A file that is already gone is no error.
void remove_file(rocksdb::Env& env, const std::filesystem::path& file);

/// Makes the folder's entries durable.
void sync_folder(rocksdb::Env& env, const std::filesystem::path& folder);

/// Makes `folder` and those above it as needed. It is durable afterwards, even if an earlier
/// process made it and died.
void make_durable_folder(rocksdb::Env& env, const std::filesystem::path& folder);

}  // namespace shardstep
