#pragma once

#include <cstring>
#include <memory>
#include <vector>

#include "server/embedding/row_map_snapshot.h"
#include "server/embedding/table_set.h"

namespace shardstep {

/// A row of an undo log is a stored row and one more float: 1, or 0 if there was no such row.
inline bool existed(const void* logged, size_t width) {
  float flag = 0;
  std::memcpy(&flag, static_cast<const char*>(logged) + width * sizeof(float), sizeof flag);
  return flag != 0;
}

struct TableSnapshot {
  uint32_t tensor = 0;
  size_t width = 0;
  std::shared_ptr<RowMapSnapshot> rows;
  /// If not null, an undo log whose rows take the place of those.
  std::shared_ptr<RowMapSnapshot> undo;
};

/// `storage` keeps alive the memory and the disk that the tables refer to.
std::unique_ptr<RowSnapshot> make_snapshot(std::shared_ptr<void> storage,
                                           std::vector<TableSnapshot> tables);

}  // namespace shardstep
