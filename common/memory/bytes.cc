#include "common/memory/bytes.h"

#include <sys/mman.h>

#include <algorithm>
#include <bit>
#include <cstdint>
#include <cstring>
#include <mutex>
#include <new>
#include <span>
#include <unordered_map>
#include <vector>

#include "common/base/arithmetic.h"
#include "common/base/text.h"
#include "common/memory/segment.h"
#include "shardstep/error.h"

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
  explicit Slabs(std::shared_ptr<SharedBudget> budget) : budget_(std::move(budget)) {}
  Slabs(const Slabs&) = delete;
  Slabs& operator=(const Slabs&) = delete;
  ~Slabs() {
    for (const auto& slab : slabs_) munmap(slab.data(), slab.size());
    if (budget_) budget_->used -= shared_bytes_;
  }

  void* take(size_t size) {
    const std::lock_guard lock(mutex_);
    if (auto& released = released_[size]; !released.empty()) {
      void* block = released.back();
      released.pop_back();
      return block;
    }
    const size_t padded = round_up(size, kAlignment);
    if (void* shared = budget_ && !is_short_ ? take_shared(padded) : nullptr) return shared;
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

  void* take_shared(size_t size) {
    try {
      shared_bytes_ += size;
      if ((budget_->used += size) > budget_->limit) {
        throw UnavailableError("the limit of " + format_bytes(budget_->limit) + " is reached.");
      }
      if (unused_shared_.size() < size) {
        const size_t last = segments_.empty() ? kHugePage : segments_.back()->memory().size();
        const size_t next = std::clamp(4 * last, size, SharedSegment::kLargest);
        unused_shared_ = segments_.emplace_back(SharedSegment::create(next))->memory();
      }
      segments_.back()->commit(unused_shared_.first(size));
    } catch (const UnavailableError& error) {
      shared_bytes_ -= size;
      budget_->used -= size;
      is_short_ = true;
      budget_->on_shortage(std::string("shared memory is short, and the rest goes over TCP: ") +
                           error.what());
      return nullptr;
    }
    return std::exchange(unused_shared_, unused_shared_.subspan(size)).data();
  }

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

  /// Null unless it is to share.
  std::shared_ptr<SharedBudget> budget_;
  std::vector<std::shared_ptr<SharedSegment>> segments_;
  std::span<std::byte> unused_shared_;
  uint64_t shared_bytes_ = 0;
  bool is_short_ = false;
};

BytePool::BytePool() : BytePool(nullptr) {}

BytePool::BytePool(std::shared_ptr<SharedBudget> budget)
    : slabs_(std::make_shared<Slabs>(std::move(budget))) {}

struct BytePool::Release {
  std::shared_ptr<Slabs> slabs;
  size_t size;

  void operator()(void* block) const { slabs->release(block, size); }
};

Bytes BytePool::take(size_t size) const {
  void* data = slabs_->take(size);
  return {std::shared_ptr<void>(data, Release{slabs_, size}), data, size};
}

Bytes BytePool::take_rounded(size_t size) const { return take(std::bit_ceil(size)).slice(0, size); }

bool BytePool::has(const Bytes& block) const {
  const auto* release = std::get_deleter<Release>(block.owner_);
  return release != nullptr && release->slabs == slabs_;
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
