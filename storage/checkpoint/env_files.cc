#include "storage/checkpoint/env_files.h"

#include <algorithm>
#include <memory>

#include <fmt/format.h>

#include "common/base/text.h"
#include "storage/files/errors.h"

namespace shardstep {

namespace fs = std::filesystem;

void require_ok(const rocksdb::Status& status, std::string_view verb, const fs::path& path) {
  if (status.ok()) return;
  // RocksDB says "IO error: While doing this: PATH: reason".
  std::string reason = status.ToString();
  const size_t colon = reason.rfind(": ");
  if (status.IsIOError() && colon != std::string::npos) reason.erase(0, colon + 2);
  throw IoError(fmt::format("cannot {} {}: {}.", verb, quote(path.string()), printable(reason)));
}

bool is_broken_link(const fs::path& path) {
  std::error_code ignored;
  return is_symlink(path, ignored) && !exists(path, ignored);
}

std::vector<std::string> names_in(rocksdb::Env& env, const fs::path& folder) {
  std::vector<std::string> names;
  rocksdb::Status status = env.GetChildren(folder, &names);
  if (status.IsNotFound()) {
    // RocksDB says the same of a folder that may not be read, which must not pass for an empty one.
    std::error_code error;
    const fs::directory_iterator probe(folder, error);
    if (error && error != std::errc::no_such_file_or_directory) {
      throw IoError(fmt::format("cannot list {}: {}.", quote(folder.string()), error.message()));
    }
    for (const fs::path& level : {folder, folder.parent_path()}) {
      if (!is_broken_link(level)) continue;
      throw IoError(fmt::format("cannot list {}: it is a link to a folder that is not there.",
                                quote(level.string())));
    }
    if (error || probe == fs::directory_iterator()) return {};
    // It has been made, or has become readable, just now.
    status = env.GetChildren(folder, &names);
  }
  require_ok(status, "list", folder);
  std::erase_if(names, [](const std::string& name) { return name == "." || name == ".."; });
  std::sort(names.begin(), names.end());
  return names;
}

void remove_file(rocksdb::Env& env, const fs::path& file) {
  const rocksdb::Status status = env.DeleteFile(file);
  if (!status.IsPathNotFound() && !status.IsNotFound()) require_ok(status, "remove", file);
}

void sync_folder(rocksdb::Env& env, const fs::path& folder) {
  std::unique_ptr<rocksdb::Directory> directory;
  require_ok(env.NewDirectory(folder, &directory), "open", folder);
  require_ok(directory->Fsync(), "sync", folder);
}

void make_durable_folder(rocksdb::Env& env, const fs::path& folder) {
  // A job's folder, "jobs", the data folder, and the folder that holds a run's data folders.
  constexpr int kOwnLevels = 4;
  std::vector<fs::path> levels;
  for (fs::path level = absolute(folder); level.has_relative_path(); level = level.parent_path()) {
    if (levels.size() >= kOwnLevels && env.FileExists(level).ok()) break;
    levels.push_back(level);
  }
  std::reverse(levels.begin(), levels.end());
  for (const fs::path& level : levels) {
    if (!env.FileExists(level).ok()) {
      require_ok(env.CreateDirIfMissing(level), "make", level);
      sync_folder(env, level.parent_path());
    } else if (std::unique_ptr<rocksdb::Directory> above;
               env.NewDirectory(level.parent_path(), &above).ok()) {
      // A folder above ours may be closed to reading, or on a file system that cannot sync.
      const rocksdb::Status status = above->Fsync();
      if (level.parent_path() == absolute(folder).parent_path()) {
        require_ok(status, "sync", level.parent_path());
      }
    }
  }
}

}  // namespace shardstep
