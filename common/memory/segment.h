#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <span>
#include <string>

#include "common/os/posix.h"

namespace shardstep {

/// Memory that one process writes and others may map to read. It has no name in any file system,
/// so it is gone with the last process that has it, however they end.
class SharedSegment {
 public:
  static constexpr size_t kLargest = size_t{1} << 30U;

  /// Takes no memory yet. Throws UnavailableError.
  static std::shared_ptr<SharedSegment> create(size_t size);
  /// Maps another process's. Throws ProtocolError or UnavailableError.
  static std::shared_ptr<SharedSegment> open(const Descriptor& file);
  /// The segment of this process's making that holds `address`, or null.
  static std::shared_ptr<SharedSegment> holding(const void* address);

  SharedSegment(Descriptor file, std::span<std::byte> memory);
  SharedSegment(const SharedSegment&) = delete;
  SharedSegment& operator=(const SharedSegment&) = delete;
  ~SharedSegment();

  /// Gives a part its memory, so that touching it cannot fail. Throws UnavailableError.
  void commit(std::span<std::byte> part) const;

  uint64_t number() const { return number_; }
  int fd() const { return file_.get(); }
  std::span<std::byte> memory() const { return memory_; }

 private:
  Descriptor file_;
  std::span<std::byte> memory_;
  uint64_t number_;
};

/// How much shared memory some pools may take together.
struct SharedBudget {
  uint64_t limit = 0;
  /// Each pool calls it once, on any thread, with a line for the log when it has to do without.
  std::function<void(const std::string&)> on_shortage;
  std::atomic<uint64_t> used = 0;
};

}  // namespace shardstep
