#include "common/bytes.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <mutex>
#include <new>
#include <span>
#include <unordered_map>
#include <vector>

#include "common/arithmetic.h"

namespace shardstep {

Bytes Bytes::allocate(size_t size) {
  if (size == 0) return {};
  void* data = ::operator new(size);
  return {std::shared_ptr<void>(data, [](void* block) { ::operator delete(block); }), data, size};
}

Bytes Bytes::copy_of(const void* data, size_t size) {
  Bytes copy = allocate(size);
  if (size > 0) std::memcpy(copy.data(), data, size);
  return copy;
}

/// Cuts blocks from large mappings, on huge pages where the kernel allows. A job asks for the
/// same few sizes at every step, so free lists by exact size waste nothing.
class BytePool::Slabs {
 public:
  Slabs() = default;
  Slabs(const Slabs&) = delete;
  Slabs& operator=(const Slabs&) = delete;
  ~Slabs() {
    for (const auto& slab : slabs_) munmap(slab.data(), slab.size());
  }

  void* take(size_t size) {
    const std::lock_guard lock(mutex_);
    if (auto& released = released_[size]; !released.empty()) {
      void* block = released.back();
      released.pop_back();
      return block;
    }
    const size_t padded = round_up(size, kAlignment);
    if (unused_.size() < padded) grow(padded);
    void* block = unused_.data();
    unused_ = unused_.subspan(padded);
    return block;
  }

  void release(void* block, size_t size) {
    const std::lock_guard lock(mutex_);
    released_[size].push_back(block);
  }

 private:
  static constexpr size_t kAlignment = 64;
  static constexpr size_t kHugePage = size_t{2} << 20U;
  static constexpr size_t kLargestSlab = size_t{64} << 20U;

  void grow(size_t at_least) {
    const size_t doubled = slabs_.empty() ? 0 : std::min(2 * slabs_.back().size(), kLargestSlab);
    const size_t size = round_up(std::max(at_least, doubled), kHugePage);
    void* slab = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (slab == MAP_FAILED) throw std::bad_alloc();
    // The first slab keeps small pages, so that a small job stays small.
    if (!slabs_.empty()) madvise(slab, size, MADV_HUGEPAGE);
    unused_ = slabs_.emplace_back(static_cast<std::byte*>(slab), size);
  }

  std::mutex mutex_;
  std::vector<std::span<std::byte>> slabs_;
  std::span<std::byte> unused_;
  std::unordered_map<size_t, std::vector<void*>> released_;
};

BytePool::BytePool() : slabs_(std::make_shared<Slabs>()) {}

Bytes BytePool::take(size_t size) const {
  void* data = slabs_->take(size);
  std::shared_ptr<void> owner(data,
                              [slabs = slabs_, size](void* block) { slabs->release(block, size); });
  return {std::move(owner), data, size};
}

Bytes BytePool::take_zeroed(size_t size) const {
  Bytes block = take(size);
  std::fill_n(block.data(), size, std::byte{0});
  return block;
}

Bytes BytePool::take_copy(const Bytes& source) const {
  Bytes block = take(source.size());
  std::copy_n(source.data(), source.size(), block.data());
  return block;
}

}  // namespace shardstep
