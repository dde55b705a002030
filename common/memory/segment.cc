#include "common/memory/segment.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include <map>
#include <mutex>

#include <fmt/format.h>

#include "common/base/expect.h"
#include "common/base/text.h"
#include "shardstep/error.h"

namespace shardstep {
namespace {

struct OwnSegments {
  std::mutex mutex;
  std::map<const std::byte*, std::weak_ptr<SharedSegment>> by_start;
};

OwnSegments& own_segments() {
  // Never destroyed, since an optimizer may outlive static objects.
  static auto* segments = new OwnSegments();
  return *segments;
}

UnavailableError segment_failure(const char* verb) {
  return UnavailableError(fmt::format("cannot {} shared memory: {}.", verb, errno_text()));
}

std::span<std::byte> map_segment(const Descriptor& file, size_t size, int protection) {
  void* start = mmap(nullptr, size, protection, MAP_SHARED, file.get(), 0);
  if (start == MAP_FAILED) throw segment_failure("map");
  madvise(start, size, MADV_DONTFORK);  // A DataLoader worker would keep it alive.
  madvise(start, size, MADV_HUGEPAGE);
  return {static_cast<std::byte*>(start), size};
}

}  // namespace

std::shared_ptr<SharedSegment> SharedSegment::create(size_t size) {
  // Going over it would raise SIGXFSZ.
  if (rlimit files{}; getrlimit(RLIMIT_FSIZE, &files) == 0 && size > files.rlim_cur) {
    throw UnavailableError("the limit on file sizes is too low for shared memory.");
  }
  Descriptor file(memfd_create("shardstep", MFD_CLOEXEC | MFD_ALLOW_SEALING), "make shared memory");
  if (ftruncate(file.get(), static_cast<off_t>(size)) != 0) throw segment_failure("size");
  const auto memory = map_segment(file, size, PROT_READ | PROT_WRITE);
  auto segment = std::make_shared<SharedSegment>(std::move(file), memory);
  // From here on only the mapping above can write, and nobody can cut it short under a reader.
  if (fcntl(segment->fd(), F_ADD_SEALS,
            F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_FUTURE_WRITE | F_SEAL_SEAL) != 0) {
    throw segment_failure("seal");
  }
  keep_from_forked_children(segment->fd());
  const std::lock_guard lock(own_segments().mutex);
  own_segments().by_start[memory.data()] = segment;
  return segment;
}

std::shared_ptr<SharedSegment> SharedSegment::open(const Descriptor& file) {
  const int seals = fcntl(file.get(), F_GET_SEALS);
  struct stat status {};
  expect(seals >= 0 && (seals & F_SEAL_SHRINK) != 0 && fstat(file.get(), &status) == 0 &&
             status.st_size > 0 && static_cast<size_t>(status.st_size) <= kLargest,
         "a segment of shared memory is not sealed, or has an impossible size");
  return std::make_shared<SharedSegment>(Descriptor(),
                                         map_segment(file, status.st_size, PROT_READ));
}

std::shared_ptr<SharedSegment> SharedSegment::holding(const void* address) {
  const auto* byte = static_cast<const std::byte*>(address);
  std::shared_ptr<SharedSegment> before;
  {
    const std::lock_guard lock(own_segments().mutex);
    const auto& segments = own_segments().by_start;
    const auto next = segments.upper_bound(byte);
    if (next != segments.begin()) before = std::prev(next)->second.lock();
  }
  return before && byte < before->memory_.data() + before->memory_.size() ? before : nullptr;
}

SharedSegment::SharedSegment(Descriptor file, std::span<std::byte> memory)
    : file_(std::move(file)), memory_(memory) {
  static std::atomic<uint64_t> count = 0;
  number_ = ++count;
}

SharedSegment::~SharedSegment() {
  if (file_) {
    const std::lock_guard lock(own_segments().mutex);
    own_segments().by_start.erase(memory_.data());
  }
  munmap(memory_.data(), memory_.size());
}

void SharedSegment::commit(std::span<std::byte> part) const {
  while (fallocate(fd(), 0, part.data() - memory_.data(), static_cast<off_t>(part.size())) != 0) {
    if (errno != EINTR) throw segment_failure("allocate");
  }
}

}  // namespace shardstep
