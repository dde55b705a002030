#include "server/embedding/snapshot.h"

namespace shardstep {
namespace {

constexpr size_t kSpanFloats = size_t{1} << 18U;

/// An undo log, with null for each row that did not exist.
class UndoCursor : public SpillStore::Cursor {
 public:
  UndoCursor(std::unique_ptr<Cursor> log, size_t width) : log_(std::move(log)), width_(width) {}

  bool next() override {
    if (!log_->next()) return false;
    id = log_->id;
    row = existed(log_->row, width_) ? log_->row : nullptr;
    return true;
  }

 private:
  std::unique_ptr<Cursor> log_;
  size_t width_;
};

void read_table(const TableSnapshot& table, const std::function<void(const RowSpan&)>& on_rows) {
  auto cursor = table.rows->cursor();
  if (table.undo) {
    cursor =
        overlay(std::make_unique<UndoCursor>(table.undo->cursor(), table.width), std::move(cursor));
  }
  const size_t most = divide_up(kSpanFloats, table.width);
  std::vector<int64_t> ids;
  std::vector<float> values(most * table.width);
  const auto hand_over = [&] {
    on_rows({table.tensor, ids, std::span(values).first(ids.size() * table.width)});
    ids.clear();
  };
  while (cursor->next()) {
    if (cursor->row == nullptr) continue;
    std::memcpy(&values[ids.size() * table.width], cursor->row, table.width * sizeof(float));
    ids.push_back(cursor->id);
    if (ids.size() == most) hand_over();
  }
  if (!ids.empty()) hand_over();
}

class Snapshot : public RowSnapshot {
 public:
  Snapshot(std::shared_ptr<void> storage, std::vector<TableSnapshot> tables)
      : storage_(std::move(storage)), tables_(std::move(tables)) {}

  void read_all(const std::function<void(const RowSpan&)>& on_rows) override {
    for (const TableSnapshot& table : tables_) read_table(table, on_rows);
  }

 private:
  std::shared_ptr<void> storage_;
  std::vector<TableSnapshot> tables_;
};

}  // namespace

std::unique_ptr<RowSnapshot> make_snapshot(std::shared_ptr<void> storage,
                                           std::vector<TableSnapshot> tables) {
  return std::make_unique<Snapshot>(std::move(storage), std::move(tables));
}

}  // namespace shardstep
