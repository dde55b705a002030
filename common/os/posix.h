#pragma once

#include <sys/types.h>

#include <csignal>
#include <cstdint>
#include <initializer_list>
#include <optional>
#include <string>
#include <utility>

namespace shardstep {

/// Owns a file descriptor.
class Descriptor {
 public:
  Descriptor() = default;
  /// Takes the result of a system call. Throws UnavailableError, naming `what`, if it failed.
  Descriptor(int fd, const std::string& what);
  Descriptor(Descriptor&& other) noexcept : fd_(std::exchange(other.fd_, -1)) {}
  Descriptor& operator=(Descriptor&& other) noexcept {
    std::swap(fd_, other.fd_);
    return *this;
  }
  ~Descriptor();

  int get() const { return fd_; }
  explicit operator bool() const { return fd_ >= 0; }

 private:
  int fd_ = -1;
};

/// Lets any thread wake a thread that polls fd().
class WakeupFd {
 public:
  WakeupFd();
  int fd() const { return fd_.get(); }
  void ring() const;
  void clear() const;

 private:
  Descriptor fd_;
};

/// Blocks signals and delivers them through fd(). Make it before any thread starts.
class SignalQueue {
 public:
  explicit SignalQueue(std::initializer_list<int> signals);
  int fd() const { return fd_.get(); }
  std::optional<int> take() const;

 private:
  Descriptor fd_;
};

/// Makes every child that is forked from now on let go of this socket or sealed memory, if it is
/// still open then. A DataLoader worker that kept it would hide its parent's death.
void keep_from_forked_children(int descriptor);

/// "host:pid".
std::string process_name();

/// The cores that this process may run on, allowing for its affinity and its cgroup's quota.
unsigned usable_cores();
/// The memory of this host, or the limit of this process's cgroup if that is lower.
uint64_t usable_memory();

/// Lets malloc keep up to `bytes` that have been freed, unless the user has tuned it through the
/// environment. ZeroMQ takes each arriving chunk from malloc, as torch does each gradient. Left
/// alone, glibc gives that memory back after every step and faults it in again.
void keep_freed_memory(uint64_t bytes);

/// Not zero, and from the system's entropy.
uint64_t random_id();

/// The variable's value, unless it is unset or empty.
std::optional<std::string> environment(const char* name);

}  // namespace shardstep
