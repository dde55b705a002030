#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <utility>
#include <vector>

#include "common/job/rows.h"

namespace shardstep {

/// A row's place in memory.
using Slot = uint32_t;
constexpr Slot kNoSlot = ~Slot{0};

/// Maps any int64 to a slot, by linear probing. Unlike the standard map it can be prefetched, and
/// it knows its size to the byte. Erasing leaves no tombstone, since a cache erases for ever.
class IdIndex {
 public:
  size_t bytes() const { return entries_.size() * sizeof(Entry); }

  void prefetch(int64_t id) const { __builtin_prefetch(&entries_[home(id)]); }
  Slot find(int64_t id) const { return entries_[place(id)].slot; }

  void set(int64_t id, Slot slot) {
    Entry& entry = entries_[place(id)];
    if (entry.slot == kNoSlot) ++size_;
    entry = {id, slot};
    if (size_ > entries_.size() / 4 * 3) resize(entries_.size() * 2);
  }

  /// `id` must be there.
  void erase(int64_t id) {
    size_t hole = place(id);
    for (size_t at = wrap(hole + 1); entries_[at].slot != kNoSlot; at = wrap(at + 1)) {
      if (wrap(at - home(entries_[at].id)) < wrap(at - hole)) continue;
      entries_[hole] = entries_[at];
      hole = at;
    }
    entries_[hole] = {};
    if (--size_ < entries_.size() / 8 && entries_.size() > kSmallest) resize(entries_.size() / 2);
  }

  /// Leaves room for as many ids as it had.
  void clear() {
    const size_t capacity = std::bit_ceil(std::max(kSmallest, std::exchange(size_, 0) / 2 * 3));
    entries_.assign(std::min(capacity, entries_.size()), {});
    entries_.shrink_to_fit();
  }

 private:
  struct [[gnu::packed]] Entry {
    int64_t id = 0;
    Slot slot = kNoSlot;
  };
  static constexpr size_t kSmallest = 8;

  size_t wrap(size_t at) const { return at & (entries_.size() - 1); }
  /// From the low bits: the high ones chose the shard.
  size_t home(int64_t id) const { return wrap(mix_bits(static_cast<uint64_t>(id))); }
  size_t place(int64_t id) const {
    size_t at = home(id);
    while (entries_[at].slot != kNoSlot && entries_[at].id != id) at = wrap(at + 1);
    return at;
  }

  void resize(size_t capacity) {
    for (const Entry& entry : std::exchange(entries_, std::vector<Entry>(capacity))) {
      if (entry.slot != kNoSlot) entries_[place(entry.id)] = entry;
    }
  }

  std::vector<Entry> entries_{kSmallest};
  size_t size_ = 0;
};

}  // namespace shardstep
