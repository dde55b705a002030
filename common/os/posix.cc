#include "common/os/posix.h"

#include <fcntl.h>
#include <malloc.h>
#include <sched.h>
#include <sys/eventfd.h>
#include <sys/signalfd.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <climits>
#include <cstdlib>
#include <map>
#include <mutex>
#include <random>

#include <fmt/format.h>

#include "common/base/text.h"
#include "common/os/cgroup.h"
#include "shardstep/error.h"

namespace shardstep {

Descriptor::Descriptor(int fd, const std::string& what) : fd_(fd) {
  if (fd < 0) throw UnavailableError(fmt::format("cannot {}: {}.", what, errno_text()));
}

Descriptor::~Descriptor() {
  if (fd_ >= 0) close(fd_);
}

WakeupFd::WakeupFd() : fd_(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK), "make an eventfd") {}

void WakeupFd::ring() const { eventfd_write(fd(), 1); }

void WakeupFd::clear() const {
  eventfd_t rings = 0;
  eventfd_read(fd(), &rings);
}

SignalQueue::SignalQueue(std::initializer_list<int> signals) {
  sigset_t set;
  sigemptyset(&set);
  for (const int signal : signals) sigaddset(&set, signal);
  pthread_sigmask(SIG_BLOCK, &set, nullptr);
  fd_ = Descriptor(signalfd(-1, &set, SFD_CLOEXEC | SFD_NONBLOCK), "make a signalfd");
}

std::optional<int> SignalQueue::take() const {
  signalfd_siginfo info{};
  if (read(fd(), &info, sizeof info) != sizeof info) return std::nullopt;
  return static_cast<int>(info.ssi_signo);
}

void keep_from_forked_children(int descriptor) {
  // By inode, since the descriptor may be closed and its number used again.
  using Inode = std::pair<dev_t, ino_t>;
  static auto& sockets = *new std::map<int, Inode>();
  static std::mutex mutex;
  static const auto inode_of = [](int fd) {
    struct stat status {};
    return fstat(fd, &status) == 0 ? std::pair(status.st_dev, status.st_ino) : Inode();
  };
  [[maybe_unused]] static const int registered =
      pthread_atfork([] { mutex.lock(); }, [] { mutex.unlock(); },
                     [] {
                       for (const auto& [fd, inode] : sockets) {
                         if (inode != Inode() && inode_of(fd) == inode) close(fd);
                       }
                       mutex.unlock();
                     });
  const std::lock_guard lock(mutex);
  // ZeroMQ tells of a socket late, when its number may already be some file's.
  struct stat status {};
  if (fstat(descriptor, &status) == 0 &&
      (S_ISSOCK(status.st_mode) || fcntl(descriptor, F_GET_SEALS) > F_SEAL_SEAL)) {
    sockets[descriptor] = {status.st_dev, status.st_ino};
  }
}

std::string process_name() {
  std::array<char, HOST_NAME_MAX + 1> host{};
  gethostname(host.data(), host.size() - 1);
  return fmt::format("{}:{}", host.data(), getpid());
}

unsigned usable_cores() {
  cpu_set_t set;
  const uint64_t cores =
      sched_getaffinity(0, sizeof set, &set) == 0 ? CPU_COUNT(&set) : sysconf(_SC_NPROCESSORS_ONLN);
  return static_cast<unsigned>(std::max<uint64_t>(std::min(cores, read_cgroup_limits().cores), 1));
}

uint64_t usable_memory() {
  const uint64_t bytes = sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);
  return std::min(bytes, read_cgroup_limits().memory_bytes);
}

void keep_freed_memory(uint64_t bytes) {
  if (environment("MALLOC_TRIM_THRESHOLD_") || environment("MALLOC_MMAP_THRESHOLD_") ||
      environment("GLIBC_TUNABLES").value_or("").find("glibc.malloc") != std::string::npos) {
    return;
  }
  // The highest values that glibc's own adjustment would reach are the lowest that are set.
  constexpr int kLargestFromHeap = 32 << 20;
  static std::atomic<uint64_t> kept = uint64_t{2} * kLargestFromHeap;
  kept = std::min<uint64_t>(std::max<uint64_t>(kept, bytes), INT_MAX);
  mallopt(M_MMAP_THRESHOLD, kLargestFromHeap);
  mallopt(M_TRIM_THRESHOLD, static_cast<int>(kept));
}

uint64_t random_id() {
  std::random_device entropy;
  return std::uniform_int_distribution<uint64_t>(1, UINT64_MAX)(entropy);
}

std::optional<std::string> environment(const char* name) {
  const char* value = std::getenv(name);
  if (value == nullptr || *value == '\0') return std::nullopt;
  return value;
}

}  // namespace shardstep
