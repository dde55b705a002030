#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "server/embedding/row_map.h"
#include "server/embedding/row_rule.h"
#include "server/embedding/snapshot.h"

namespace shardstep {

/// One tensor's rows and their undo log. It takes memory and gives none back: its owner calls it
/// with at most piece_rows() ids, and sweeps its maps in between.
class Table {
 public:
  Table(uint32_t tensor, const TensorSpec& spec, RowMemory& memory, SpillStore& disk);

  const TensorSpec& spec() const { return spec_; }
  size_t dim() const { return dim_; }
  size_t width() const { return width_; }
  size_t piece_rows() const { return slots_.size(); }
  RowMap& rows() { return rows_; }
  RowMap& undo() { return undo_; }

  /// Writes the first `floats` of each row: dim() or width().
  void read(std::span<const int64_t> ids, size_t floats, float* out);
  void write(std::span<const int64_t> ids, const float* values, bool log);
  void step(const RowRule& rule, std::span<const int64_t> ids, const float* gradients, bool log,
            float* out);

  /// Puts a row back as its entry in the undo log has it.
  void restore(int64_t id, const void* logged);
  TableSnapshot freeze(bool kept);

 private:
  void initialise(int64_t id, size_t floats, float* out) const;
  void prefetch(size_t place, size_t count, size_t floats) const;
  /// Calls `change` with each id's place and its row. A new row is initialised only if `reads`.
  template <typename Change>
  void change_rows(std::span<const int64_t> ids, bool log, bool reads, Change change);

  const uint32_t tensor_;
  const TensorSpec spec_;
  const size_t dim_;
  const size_t width_;
  RowMap rows_;
  RowMap undo_;
  /// Of the current piece, in each map.
  std::vector<Slot> slots_;
  std::vector<Slot> undo_slots_;
};

}  // namespace shardstep
