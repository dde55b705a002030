#include "storage/files/files.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>

#include <fmt/format.h>

#include "common/base/text.h"
#include "common/os/posix.h"
#include "shardstep/error.h"

namespace shardstep {
namespace {

/// Checks the system calls of one operation on one file.
class SyscallChecker {
 public:
  SyscallChecker(std::string_view verb, const std::filesystem::path& path)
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
  const SyscallChecker check("read", path);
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

InputFile::InputFile(std::filesystem::path path)
    : path_(std::move(path)),
      file_(SyscallChecker("read", path_).open(path_, O_RDONLY | O_NONBLOCK)) {}

Bytes InputFile::read(uint64_t offset, size_t size) const {
  const SyscallChecker check("read", path_);
  void* data = ::operator new(size);
  Bytes bytes(std::shared_ptr<void>(data, [](void* block) { ::operator delete(block); }), data,
              size);
  for (size_t done = 0; done < size;) {
    const ssize_t count = pread(file_.get(), bytes.data() + done, size - done, offset + done);
    check.require(count >= 0 || errno == EINTR);
    if (count == 0) check.fail("it has been cut short");
    if (count > 0) done += count;
  }
  return bytes;
}

FileReplacement::FileReplacement(std::filesystem::path path)
    : path_(std::move(path)), partial_(fmt::format("{}.partial-{}", path_.string(), getpid())) {
  const SyscallChecker check("write", path_);
  if (struct stat status{}; stat(path_.c_str(), &status) == 0 && !S_ISREG(status.st_mode)) {
    check.fail(S_ISDIR(status.st_mode) ? "it is a folder" : "it is not a regular file");
  }
  file_ = check.open(partial_, O_WRONLY | O_CREAT | O_TRUNC);
}

FileReplacement::~FileReplacement() { unlink(partial_.c_str()); }

void FileReplacement::write(uint64_t offset, std::string_view bytes) const {
  const SyscallChecker check("write", path_);
  for (size_t done = 0; done < bytes.size();) {
    const ssize_t count = pwrite(file_.get(), &bytes[done], bytes.size() - done, offset + done);
    check.require(count >= 0 || errno == EINTR);
    if (count > 0) done += count;
  }
}

void FileReplacement::commit() const {
  const SyscallChecker check("write", path_);
  check.require(fsync(file_.get()) == 0 && rename(partial_.c_str(), path_.c_str()) == 0);
  check.require(fsync(check.open(absolute(path_).parent_path(), O_RDONLY).get()) == 0);
}

void replace_file(const std::filesystem::path& path, std::span<const std::string_view> pieces) {
  const FileReplacement file(path);
  uint64_t offset = 0;
  for (const std::string_view piece : pieces) {
    file.write(offset, piece);
    offset += piece.size();
  }
  file.commit();
}

}  // namespace shardstep
