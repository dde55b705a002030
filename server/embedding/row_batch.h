#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <tuple>
#include <vector>

namespace shardstep {

/// Rows on their way to disk.
class RowBatch {
 public:
  size_t size() const { return changes_.size(); }
  size_t bytes() const { return values_.size() + changes_.size() * sizeof(Change); }

  void add(uint64_t space, int64_t id, std::string_view row) {
    changes_.push_back({space, id, values_.size(), row.size()});
    values_.append(row);
  }

  void clear() {
    changes_.clear();
    values_.clear();
  }

  /// By space and id. Changes to one row stay in order.
  void sort() { std::stable_sort(changes_.begin(), changes_.end(), before); }

  /// The last change to the row, in a sorted batch.
  std::optional<std::string_view> find(uint64_t space, int64_t id) const {
    const Change wanted{space, id};
    const auto after = std::upper_bound(changes_.begin(), changes_.end(), wanted, before);
    if (after == changes_.begin() || before(after[-1], wanted)) return std::nullopt;
    return row_of(after[-1]);
  }

  template <typename Visit>
  void for_each(Visit visit) const {
    for (const Change& change : changes_) visit(change.space, change.id, row_of(change));
  }

 private:
  struct Change {
    uint64_t space = 0;
    int64_t id = 0;
    size_t offset = 0;
    size_t size = 0;
  };

  static bool before(const Change& a, const Change& b) {
    return std::tie(a.space, a.id) < std::tie(b.space, b.id);
  }
  std::string_view row_of(const Change& change) const {
    return {values_.data() + change.offset, change.size};
  }

  std::vector<Change> changes_;
  std::string values_;
};

}  // namespace shardstep
