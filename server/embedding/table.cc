#include "server/embedding/table.h"

#include <algorithm>
#include <cstring>

#include "server/embedding/row_kernels.h"

namespace shardstep {
namespace {

constexpr size_t kPieceFloats = size_t{1} << 17U;
constexpr size_t kPieceRows = 1024;
constexpr size_t kPrefetchRows = 6;
constexpr size_t kPrefetchFloats = 256;
constexpr size_t kLineFloats = 16;
/// The log lasts for a step, so it is the last thing worth evicting.
constexpr uint8_t kUndoGrace = RowMap::kMostCredit;

}  // namespace

Table::Table(uint32_t tensor, const TensorSpec& spec, RowMemory& memory, SpillStore& disk)
    : tensor_(tensor),
      spec_(spec),
      dim_(row_dim(spec)),
      width_(row_width(spec)),
      rows_(memory, disk, width_, 0),
      undo_(memory, disk, width_ + 1, kUndoGrace),
      slots_(std::min<size_t>(divide_up(kPieceFloats, width_), kPieceRows)),
      undo_slots_(slots_.size()) {}

void Table::initialise(int64_t id, size_t floats, float* out) const {
  if (spec_.init_std == 0) {
    std::fill_n(out, dim_, 0.0F);
  } else {
    row_kernels::noise(spec_.seed, id, spec_.init_std, out, dim_);
  }
  const bool moments = spec_.row_optimizer == OptimizerKind::SparseAdam;
  std::fill(out + dim_, out + floats, moments ? 0.0F : spec_.initial_accumulator);
}

// GCC takes a function that only prefetches for one that does nothing, unless it is inlined first.
[[gnu::always_inline]] inline void Table::prefetch(size_t place, size_t count,
                                                   size_t floats) const {
  if (place >= count || slots_[place] == kNoSlot) return;
  const float* row = rows_.row(slots_[place]);
  for (size_t i = 0; i < std::min(floats, kPrefetchFloats); i += kLineFloats) {
    __builtin_prefetch(row + i);
  }
}

void Table::read(std::span<const int64_t> ids, size_t floats, float* out) {
  rows_.find(ids, RowMap::Use::kRead, slots_.data());
  for (size_t i = 0; i < ids.size(); ++i, out += floats) {
    prefetch(i + kPrefetchRows, ids.size(), floats);
    if (slots_[i] == kNoSlot) {
      initialise(ids[i], floats, out);
    } else {
      std::copy_n(rows_.row(slots_[i]), floats, out);
    }
  }
}

template <typename Change>
void Table::change_rows(std::span<const int64_t> ids, bool log, bool reads, Change change) {
  rows_.find(ids, RowMap::Use::kChange, slots_.data());
  if (log) undo_.find(ids, RowMap::Use::kChange, undo_slots_.data());
  for (size_t i = 0; i < ids.size(); ++i) {
    prefetch(i + kPrefetchRows, ids.size(), width_);
    const bool exists = slots_[i] != kNoSlot;
    if (log && undo_slots_[i] == kNoSlot) {
      float* logged = undo_.change(undo_.add(ids[i]));
      if (exists) {
        std::copy_n(rows_.row(slots_[i]), width_, logged);
      } else {
        std::fill_n(logged, width_, 0.0F);
      }
      logged[width_] = exists ? 1 : 0;
    }
    float* row = rows_.change(exists ? slots_[i] : rows_.add(ids[i]));
    if (!exists && reads) initialise(ids[i], width_, row);
    change(i, row);
  }
}

void Table::write(std::span<const int64_t> ids, const float* values, bool log) {
  change_rows(ids, log, false,
              [&](size_t i, float* row) { std::copy_n(values + i * width_, width_, row); });
}

void Table::step(const RowRule& rule, std::span<const int64_t> ids, const float* gradients,
                 bool log, float* out) {
  change_rows(ids, log, true, [&](size_t i, float* row) {
    row_kernels::step(rule, gradients + i * dim_, row, dim_);
    if (out != nullptr) std::copy_n(row, dim_, out + i * dim_);
  });
}

void Table::restore(int64_t id, const void* logged) {
  change_rows({&id, 1}, false, false, [&](size_t /*place*/, float* row) {
    if (!existed(logged, width_)) return initialise(id, width_, row);
    std::memcpy(row, logged, width_ * sizeof(float));
  });
}

TableSnapshot Table::freeze(bool kept) {
  return {tensor_, width_, rows_.freeze(), kept ? undo_.freeze() : nullptr};
}

}  // namespace shardstep
