#include "server/embedding/row_map_snapshot.h"

#include <algorithm>
#include <cstring>

namespace shardstep {
namespace {

/// The floats that a reader copies while it holds the lock.
constexpr size_t kBatchFloats = size_t{1} << 15U;

}  // namespace

class RowMapSnapshot::MemoryCursor : public SpillStore::Cursor {
 public:
  explicit MemoryCursor(RowMapSnapshot& rows)
      : rows_(rows), batch_(divide_up(kBatchFloats, rows.width_)), values_(batch_ * rows.width_) {}

  bool next() override {
    const std::span rest = std::span(rows_.order_).subspan(at_);
    if (rest.empty()) return false;
    if (at_ % batch_ == 0) rows_.read(rest.first(std::min(batch_, rest.size())), values_.data());
    id = rows_.ids_[rest.front()];
    row = &values_[at_++ % batch_ * rows_.width_];
    return true;
  }

 private:
  RowMapSnapshot& rows_;
  size_t batch_;
  std::vector<float> values_;
  size_t at_ = 0;
};

RowMapSnapshot::RowMapSnapshot(RowMemory& memory, SpillStore& disk,
                               std::unique_ptr<SpillStore::View> view, RowPages rows,
                               std::vector<int64_t> ids, const std::function<bool(Slot)>& dirty)
    : memory_(memory),
      disk_(disk),
      view_(std::move(view)),
      ids_(std::move(ids)),
      width_(rows.width()),
      index_charge_(memory.used),
      rows_(std::move(rows)),
      places_(ids_.size(), kUnused),
      copies_(memory, width_),
      copies_charge_(memory.preserved) {
  order_.reserve(ids_.size());
  for (Slot slot = 0; slot < ids_.size(); ++slot) {
    if (!dirty(slot)) continue;
    places_[slot] = kInPlace;
    order_.push_back(slot);
  }
  index_charge_.set(ids_.size() * (sizeof(int64_t) + 2 * sizeof(Slot)));
}

void RowMapSnapshot::preserve(Slot slot) {
  const std::lock_guard lock(mutex_);
  if (slot >= places_.size() || places_[slot] != kInPlace) return;
  if (copy_count_ == copies_.capacity()) {
    if (copy_count_ > 0 && memory_.preserved >= memory_.budget() / 8) {
      spill_last_page();
    } else {
      copies_.grow();
      copies_charge_.set(copies_.bytes());
    }
    last_page_.clear();
  }
  std::copy_n(rows_[slot], width_, copies_[copy_count_]);
  places_[slot] = copy_count_++;
  last_page_.push_back(slot);
}

void RowMapSnapshot::spill_last_page() {
  if (!spilled_) spilled_ = disk_.make_space(copies_.row_bytes());
  for (const Slot slot : last_page_) disk_.put(*spilled_, slot, copies_[places_[slot]]);
  disk_.settle();
  for (const Slot slot : last_page_) places_[slot] = kOnDisk;
  copy_count_ -= last_page_.size();
}

void RowMapSnapshot::shrink_to(size_t rows) {
  const std::lock_guard lock(mutex_);
  rows_.shrink_to(rows);
}

void RowMapSnapshot::read(std::span<const Slot> slots, float* out) {
  std::vector<int64_t> keys;
  std::vector<float*> targets;
  {
    const std::lock_guard lock(mutex_);
    for (const Slot slot : slots) {
      const Slot place = places_[slot];
      if (place == kOnDisk) {
        keys.push_back(slot);
        targets.push_back(out);
      } else {
        std::copy_n(place == kInPlace ? rows_[slot] : copies_[place], width_, out);
      }
      out += width_;
    }
  }
  if (keys.empty()) return;
  disk_.get_settled(*spilled_, keys, [&](size_t i, const void* row) {
    std::memcpy(targets[i], row, width_ * sizeof(float));
  });
}

std::unique_ptr<SpillStore::Cursor> RowMapSnapshot::cursor() {
  std::sort(order_.begin(), order_.end(), [&](Slot a, Slot b) { return ids_[a] < ids_[b]; });
  auto in_memory = std::make_unique<MemoryCursor>(*this);
  if (!view_) return in_memory;
  return overlay(std::move(in_memory), view_->cursor());
}

}  // namespace shardstep
