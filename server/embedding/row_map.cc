#include "server/embedding/row_map.h"

#include <algorithm>
#include <cstring>

namespace shardstep {

RowMap::RowMap(RowMemory& memory, SpillStore& disk, size_t width, uint8_t grace)
    : memory_(memory),
      disk_(disk),
      grace_(grace),
      rows_(memory, width),
      index_charge_(memory.used) {}

void RowMap::find(std::span<const int64_t> ids, Use use, Slot* slots) {
  for (const int64_t id : ids) index_.prefetch(id);
  for (size_t i = 0; i < ids.size(); ++i) {
    slots[i] = index_.find(ids[i]);
    if (slots[i] != kNoSlot) __builtin_prefetch(&marks_[slots[i]]);
  }
  for (const Slot slot : std::span(slots, ids.size())) {
    if (slot == kNoSlot) continue;
    Marks& marks = marks_[slot];
    if (use == Use::kRead || !marks.read) {
      ++hits_;
      marks.credit = std::min<uint8_t>(marks.credit + kCreditPerUse, kMostCredit);
    }
    marks.read = use == Use::kRead;
  }
  if (space_) load(ids, use, slots);
}

void RowMap::load(std::span<const int64_t> ids, Use use, Slot* slots) {
  std::vector<int64_t> absent;
  std::vector<Slot*> targets;
  for (size_t i = 0; i < ids.size(); ++i) {
    if (slots[i] != kNoSlot) continue;
    absent.push_back(ids[i]);
    targets.push_back(&slots[i]);
  }
  if (absent.empty()) return;
  disk_.get(*space_, absent, [&](size_t i, const void* row) {
    ++misses_;
    Slot& slot = *targets[i] = index_.find(absent[i]);  // The id may be there twice.
    if (slot != kNoSlot) return;
    // A row that is read is about to be stepped, and should not have to be loaded again for that.
    slot = append(absent[i], {.credit = std::max<uint8_t>(grace_, use == Use::kRead ? 1 : 0),
                              .read = use == Use::kRead});
    std::memcpy(rows_[slot], row, rows_.row_bytes());
  });
}

Slot RowMap::add(int64_t id) {
  const Slot slot = append(id, {.credit = grace_, .dirty = true});
  ++size_;
  return slot;
}

Slot RowMap::append(int64_t id, Marks marks) {
  const auto slot = static_cast<Slot>(ids_.size());
  if (slot == rows_.capacity()) rows_.grow();
  if (slot == ids_.capacity()) {
    // More gently than a vector would, since what is spare counts against the budget.
    ids_.reserve(slot + slot / 4 + 8);
    marks_.reserve(ids_.capacity());
  }
  ids_.push_back(id);
  marks_.push_back(marks);
  index_.set(id, slot);
  count_index();
  return slot;
}

void RowMap::remove(Slot slot) {
  const auto last = static_cast<Slot>(ids_.size() - 1);
  release(slot);
  release(last);
  index_.erase(ids_[slot]);
  if (slot != last) {
    std::copy_n(rows_[last], rows_.width(), rows_[slot]);
    ids_[slot] = ids_[last];
    marks_[slot] = marks_[last];
    index_.set(ids_[slot], slot);
  }
  ids_.pop_back();
  marks_.pop_back();
  if (last + rows_.rows_per_page() == rows_.capacity()) {
    rows_.shrink_to(last);
    for (const auto& weak : frozen_) {
      if (const auto frozen = weak.lock()) frozen->shrink_to(last);
    }
  }
  if (last < ids_.capacity() / 2) {
    ids_.shrink_to_fit();
    marks_.shrink_to_fit();
  }
  count_index();
}

void RowMap::clear() {
  // The pages are never written again, so those who share them need no copies.
  frozen_.clear();
  rows_.shrink_to(0);
  if (ids_.size() < ids_.capacity() / 2) {
    ids_.shrink_to_fit();
    marks_.shrink_to_fit();
  }
  ids_.clear();
  marks_.clear();
  index_.clear();
  count_index();
  space_.reset();
  size_ = 0;
}

bool RowMap::sweep() {
  if (hand_ >= ids_.size()) {
    hand_ = 0;
    return false;
  }
  // An evicted row's slot goes to the newest row, which the hand then leaves behind.
  const Slot slot = hand_++;
  Marks& marks = marks_[slot];
  if (marks.credit > 0) {
    --marks.credit;
    return true;
  }
  if (marks.dirty) {
    if (!space_) space_ = disk_.make_space(rows_.row_bytes());
    disk_.put(*space_, ids_[slot], rows_[slot]);
  }
  remove(slot);
  return true;
}

std::shared_ptr<RowMapSnapshot> RowMap::freeze() {
  const auto share_if_dirty = [&](Slot slot) { return marks_[slot].shared = marks_[slot].dirty; };
  auto frozen = std::make_shared<RowMapSnapshot>(
      memory_, disk_, space_ ? disk_.view(space_) : nullptr, rows_, ids_, share_if_dirty);
  std::erase_if(frozen_, [](const auto& weak) { return weak.expired(); });
  frozen_.push_back(frozen);
  return frozen;
}

void RowMap::preserve(Slot slot) {
  for (const auto& weak : frozen_) {
    if (const auto frozen = weak.lock()) frozen->preserve(slot);
  }
  marks_[slot].shared = false;
}

void RowMap::count_index() {
  index_charge_.set(index_.bytes() + ids_.capacity() * (sizeof(int64_t) + sizeof(Marks)));
}

}  // namespace shardstep
