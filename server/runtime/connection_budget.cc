#include "server/runtime/connection_budget.h"

#include <dlfcn.h>
#include <linux/tcp.h>
#include <netinet/in.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>

namespace shardstep {
namespace {

uint64_t reserved_descriptors(uint64_t limit) { return std::min<uint64_t>(limit / 4, 2048); }

/// A new descriptor gets the lowest free number, so the highest numbers serve as the reserve.
bool is_reserved(int connection) {
  const uint64_t limit = open_file_limit();
  uint64_t reserved = reserved_descriptors(limit);
  if (static_cast<uint64_t>(connection) < limit - reserved) return false;
  // A worker that has been admitted over TCP must also get its Unix socket for shared memory.
  int family = 0;
  socklen_t size = sizeof family;
  if (getsockopt(connection, SOL_SOCKET, SO_DOMAIN, &family, &size) == 0 && family == AF_UNIX)
    reserved /= 2;
  return static_cast<uint64_t>(connection) >= limit - reserved;
}

/// Whether it has sent no more than ZeroMQ's greeting. False if the kernel does not count.
bool is_idle_connection(int fd) {
  constexpr uint64_t kGreetingBytes = 64;
  tcp_info info{};
  socklen_t size = sizeof info;
  return getsockopt(fd, IPPROTO_TCP, TCP_INFO, &info, &size) == 0 && info.tcpi_segs_in > 0 &&
         info.tcpi_bytes_received <= kGreetingBytes;
}

}  // namespace

void raise_open_file_limit() {
  if (rlimit files{}; getrlimit(RLIMIT_NOFILE, &files) == 0) {
    files.rlim_cur = files.rlim_max;
    setrlimit(RLIMIT_NOFILE, &files);
  }
}

uint64_t open_file_limit() {
  rlimit files{};
  return getrlimit(RLIMIT_NOFILE, &files) == 0 ? files.rlim_cur : UINT64_MAX;
}

size_t AcceptedConnections::add(int fd) {
  remove(fd);
  arrival_of_[fd] = ++arrivals_;
  maybe_idle_[arrivals_] = fd;

  const uint64_t limit = open_file_limit();
  const uint64_t usable = limit - reserved_descriptors(limit);
  if (static_cast<uint64_t>(fd) < usable / 4 * 3) return 0;
  const size_t closing_before = closing_.size();
  // The newest are spared, since a client too is idle for its first round trip.
  while (maybe_idle_.size() > usable / 8) {
    auto oldest = maybe_idle_.extract(maybe_idle_.begin());
    if (!is_idle_connection(oldest.mapped())) continue;
    shutdown(oldest.mapped(), SHUT_RDWR);
    closing_.insert(std::move(oldest));
  }
  return closing_.size() - closing_before;
}

void AcceptedConnections::remove(int fd) {
  const auto gone = arrival_of_.extract(fd);
  if (!gone) return;
  maybe_idle_.erase(gone.mapped());
  closing_.erase(gone.mapped());
}

size_t AcceptedConnections::count_clients() {
  std::erase_if(maybe_idle_, [](const auto& entry) { return !is_idle_connection(entry.second); });
  return size() - maybe_idle_.size() - closing_.size();
}

}  // namespace shardstep

// ZeroMQ accepts on a thread of its own, with no limit and no hook, and reports it only afterwards.
// By then a burst of connections may have taken every descriptor.
// NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name)
extern "C" int accept4(int listener, sockaddr* address, socklen_t* size, int flags) {
  static auto* const next = reinterpret_cast<decltype(&accept4)>(dlsym(RTLD_NEXT, "accept4"));
  const int connection = next(listener, address, size, flags);
  if (connection < 0 || !shardstep::is_reserved(connection)) return connection;
  close(connection);
  errno = EMFILE;
  return -1;
}

// Asio, which serves HTTP, calls this one.
// NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name)
extern "C" int accept(int listener, sockaddr* address, socklen_t* size) {
  return accept4(listener, address, size, SOCK_CLOEXEC);
}
