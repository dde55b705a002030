#include "server/embedding/scratch_folder.h"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <cerrno>

#include <fmt/format.h>

#include "storage/files/errors.h"

namespace shardstep {
namespace {

namespace fs = std::filesystem;

/// Empty, with errno set, if it cannot be had.
Descriptor try_lock(const fs::path& path) {
  const int fd = open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  if (fd < 0) return {};
  Descriptor lock(fd, path.string());
  return flock(fd, LOCK_EX | LOCK_NB) == 0 ? std::move(lock) : Descriptor();
}

}  // namespace

ScratchFolder::ScratchFolder(const fs::path& parent)
    : path_(parent / fmt::format("{:016x}", random_id())) {
  std::error_code error;
  fs::create_directories(path_, error);
  // Another thread's folder may have gone just then, and taken the parent with it.
  if (error) fs::create_directories(path_, error);
  if (!error && !(lock_ = try_lock(path_))) error.assign(errno, std::generic_category());
  if (error) {
    throw IoError(fmt::format("cannot make {} for the table rows that do not fit in memory: {}.",
                              path_.string(), error.message()));
  }
}

ScratchFolder::~ScratchFolder() {
  std::error_code ignored;
  fs::remove_all(path_, ignored);
  rmdir(path_.parent_path().c_str());
}

void ScratchFolder::wipe_leftovers(const fs::path& parent) {
  std::error_code error;
  for (fs::directory_iterator entry(parent, error); !error && entry != fs::directory_iterator();
       entry.increment(error)) {
    std::error_code ignored;
    if (const Descriptor lock = try_lock(entry->path())) fs::remove_all(entry->path(), ignored);
  }
  rmdir(parent.c_str());
}

}  // namespace shardstep
