#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "server/embedding/row_map_snapshot.h"

namespace shardstep {

/// Rows of one width by id, each in memory, on disk or both. Those in memory fill the slots from 0
/// without gaps, so that what one map gives up is whole pages that another can take.
///
/// A slot is valid until the next sweep() or clear(). After a sweep, the disk must be flushed
/// before the next find() or freeze().
class RowMap {
 public:
  static constexpr uint8_t kMostCredit = 31;

  /// A new row survives `grace` sweeps without being used.
  RowMap(RowMemory& memory, SpillStore& disk, size_t width, uint8_t grace);

  /// A change that follows a read of the row is part of the same use, and is not counted again.
  enum class Use { kRead, kChange };
  /// Writes each id's slot, or kNoSlot if it has no row. Rows on disk are brought into memory.
  void find(std::span<const int64_t> ids, Use use, Slot* slots);
  /// For an id that find() did not find. The row is not initialised.
  Slot add(int64_t id);
  void clear();

  const float* row(Slot slot) const { return rows_[slot]; }
  float* change(Slot slot) {
    release(slot);
    marks_[slot].dirty = true;
    return rows_[slot];
  }

  /// Moves the hand of the CLOCK over one row, and evicts it if it has no credit left. At the end
  /// it returns false instead, and starts again.
  bool sweep();

  std::shared_ptr<RowMapSnapshot> freeze();

  uint64_t size() const { return size_; }
  size_t in_memory() const { return ids_.size(); }
  uint64_t hits() const { return hits_; }
  uint64_t misses() const { return misses_; }

 private:
  struct Marks {
    /// Sweeps that the row will survive.
    uint8_t credit : 5;
    /// Since the last change.
    bool read : 1;
    /// The disk lacks these values.
    bool dirty : 1;
    /// One of `frozen_` may read these values.
    bool shared : 1;
  };
  /// Large, so that rows which were used only once leave well before the others.
  static constexpr uint8_t kCreditPerUse = 8;

  void load(std::span<const int64_t> ids, Use use, Slot* slots);
  Slot append(int64_t id, Marks marks);
  void remove(Slot slot);
  /// Comes before any write to the slot.
  void release(Slot slot) {
    if (marks_[slot].shared) preserve(slot);
  }
  void preserve(Slot slot);
  void count_index();

  RowMemory& memory_;
  SpillStore& disk_;
  const uint8_t grace_;
  IdIndex index_;
  RowPages rows_;
  std::vector<int64_t> ids_;
  std::vector<Marks> marks_;
  RowMemory::Charge index_charge_;
  /// Null until a row is evicted.
  std::shared_ptr<const SpillStore::Space> space_;
  std::vector<std::weak_ptr<RowMapSnapshot>> frozen_;
  Slot hand_ = 0;
  uint64_t size_ = 0;
  uint64_t hits_ = 0;
  uint64_t misses_ = 0;
};

}  // namespace shardstep
