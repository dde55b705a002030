#pragma once

#include <memory>
#include <mutex>
#include <vector>

#include "server/embedding/row_memory.h"
#include "server/embedding/spill_store.h"

namespace shardstep {

/// A RowMap's rows at one moment: a view of the disk, and over it the rows that were newer in
/// memory. Those are read where they lie, and the map calls preserve() before it changes one.
///
/// The map's thread and one reader may use it at once.
class RowMapSnapshot {
 public:
  /// `ids` and `dirty` go by slot. `view` is null if the map has nothing on disk.
  RowMapSnapshot(RowMemory& memory, SpillStore& disk, std::unique_ptr<SpillStore::View> view,
                 RowPages rows, std::vector<int64_t> ids, const std::function<bool(Slot)>& dirty);

  /// Copies the row in `slot`, if it is still needed. Past an eighth of the budget, copies go to
  /// disk.
  void preserve(Slot slot);
  /// The map has only this many rows left, and has preserved the others.
  void shrink_to(size_t rows);

  /// This object must outlive it.
  std::unique_ptr<SpillStore::Cursor> cursor();

 private:
  class MemoryCursor;
  /// A place is one of these, or a slot of `copies_`.
  static constexpr Slot kUnused = kNoSlot;
  static constexpr Slot kInPlace = kNoSlot - 1;
  static constexpr Slot kOnDisk = kNoSlot - 2;

  void spill_last_page();
  void read(std::span<const Slot> slots, float* out);

  RowMemory& memory_;
  SpillStore& disk_;
  const std::unique_ptr<SpillStore::View> view_;
  const std::vector<int64_t> ids_;
  const size_t width_;
  /// The slots in use. The reader sorts them by id.
  std::vector<Slot> order_;
  RowMemory::Charge index_charge_;

  std::mutex mutex_;
  RowPages rows_;
  std::vector<Slot> places_;
  RowPages copies_;
  Slot copy_count_ = 0;
  /// Whose copies are in the last page of `copies_`.
  std::vector<Slot> last_page_;
  RowMemory::Charge copies_charge_;
  /// Keyed by slot.
  std::shared_ptr<const SpillStore::Space> spilled_;
};

}  // namespace shardstep
