#pragma once

#include <algorithm>
#include <map>
#include <vector>

#include "common/job/row_block.h"

namespace shardstep {

/// The rows that the shards have sent in one answer, to be found by id.
class FetchedRows {
 public:
  explicit FetchedRows(size_t shards) : shards_(shards) {}

  void add(const RowBlock& block) {
    if (block.size() == 0) return;
    auto& lists = blocks_.try_emplace(block.tensor(), shards_).first->second;
    lists[shard_of_row(block.ids().front(), shards_)].push_back(block);
  }
  void clear() { blocks_.clear(); }

  /// Null if the row is not here.
  const float* find(uint32_t tensor, int64_t id) const {
    const auto lists = blocks_.find(tensor);
    if (lists == blocks_.end()) return nullptr;
    for (const RowBlock& block : lists->second[shard_of_row(id, shards_)]) {
      const auto ids = block.ids();
      if (id > ids.back()) continue;
      const auto found = std::lower_bound(ids.begin(), ids.end(), id);
      if (*found == id) return block.row(found - ids.begin());
    }
    return nullptr;
  }

 private:
  size_t shards_;
  /// By tensor and shard.
  std::map<uint32_t, std::vector<std::vector<RowBlock>>> blocks_;
};

}  // namespace shardstep
