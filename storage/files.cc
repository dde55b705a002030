#include "storage/files.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>

#include <fmt/format.h>

#include "common/posix.h"
#include "common/text.h"
#include "shardstep/error.h"

namespace shardstep {
namespace {

/// Checks the system calls of one operation on one file.
class Checker {
 public:
  Checker(std::string_view verb, const std::filesystem::path& path)
      : what_(fmt::format("{} {}", verb, quote(path.string()))) {}

  [[noreturn]] void fail(const std::string& why) const {
    throw DataError(fmt::format("cannot {}: {}.", what_, why));
  }

  void require(bool succeeded) const {
    if (!succeeded) fail(errno_text());
  }

  Descriptor open(const std::filesystem::path& path, int flags) const {
    const int fd = ::open(path.c_str(), flags | O_CLOEXEC, 0666);
    require(fd >= 0);
    return {fd, what_};
  }

 private:
  std::string what_;
};

}  // namespace

Bytes map_file(const std::filesystem::path& path) {
  const Checker check("read", path);
  const Descriptor file = check.open(path, O_RDONLY | O_NONBLOCK);
  struct stat status {};
  check.require(fstat(file.get(), &status) == 0);
  if (!S_ISREG(status.st_mode)) {
    check.fail(S_ISDIR(status.st_mode) ? "it is a folder" : "it is not a regular file");
  }
  const auto size = static_cast<size_t>(status.st_size);
  if (size == 0) return {};
  void* data =
      mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_NORESERVE, file.get(), 0);
  check.require(data != MAP_FAILED);
  return {std::shared_ptr<void>(data, [size](void* start) { munmap(start, size); }), data, size};
}

void replace_file(const std::filesystem::path& path, std::span<const std::string_view> pieces) {
  const Checker check("write", path);
  const std::filesystem::path partial = fmt::format("{}.partial-{}", path.string(), getpid());
  try {
    const Descriptor file = check.open(partial, O_WRONLY | O_CREAT | O_TRUNC);
    for (std::string_view piece : pieces) {
      while (!piece.empty()) {
        const ssize_t written = write(file.get(), piece.data(), piece.size());
        check.require(written >= 0 || errno == EINTR);
        if (written > 0) piece.remove_prefix(written);
      }
    }
    check.require(fsync(file.get()) == 0 && rename(partial.c_str(), path.c_str()) == 0);
  } catch (const DataError&) {
    unlink(partial.c_str());
    throw;
  }
  check.require(fsync(check.open(absolute(path).parent_path(), O_RDONLY).get()) == 0);
}

}  // namespace shardstep
