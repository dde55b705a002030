#pragma once

#include <cstddef>
#include <memory>
#include <utility>

namespace shardstep {

/// A run of memory and a share in whatever keeps it alive. Copies refer to the same memory, and
/// the last one may go on any thread. Nobody writes to it once it has been handed on.
class Bytes {
 public:
  Bytes() = default;
  Bytes(std::shared_ptr<void> owner, void* data, size_t size)
      : owner_(std::move(owner)), data_(data), size_(size) {}

  /// These two are on the heap, and aligned for any scalar.
  static Bytes allocate(size_t size);
  static Bytes copy_of(const void* data, size_t size);

  size_t size() const { return size_; }
  bool empty() const { return size_ == 0; }
  std::byte* data() const { return static_cast<std::byte*>(data_); }
  Bytes slice(size_t offset, size_t size) const { return {owner_, data() + offset, size}; }

  template <typename T>
  T* at(size_t byte_offset = 0) const {
    return static_cast<T*>(static_cast<void*>(data() + byte_offset));
  }

 private:
  friend class BytePool;

  std::shared_ptr<void> owner_;
  void* data_ = nullptr;
  size_t size_ = 0;
};

struct SharedBudget;

/// Recycles blocks, so that a job in its stride asks the kernel for no memory. The block released
/// last is the next one given out, while it is still in cache. All memory goes back to the system
/// when the pool, its copies and its blocks are gone. Thread-safe.
class BytePool {
 public:
  BytePool();
  /// Its blocks are in SharedSegments as far as `budget` and the system allow.
  explicit BytePool(std::shared_ptr<SharedBudget> budget);

  /// An uninitialised block on a 64-byte boundary. Throws std::bad_alloc.
  Bytes take(size_t size) const;
  /// For sizes that may never come again: like sizes share their blocks.
  Bytes take_rounded(size_t size) const;
  Bytes take_zeroed(size_t size) const;
  Bytes take_copy(const Bytes& source) const;
  /// Whether `block` is from this pool.
  bool has(const Bytes& block) const;

 private:
  class Slabs;
  struct Release;
  std::shared_ptr<Slabs> slabs_;
};

}  // namespace shardstep
