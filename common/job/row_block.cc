#include "common/job/row_block.h"

#include <algorithm>

#include <map>
#include "common/base/expect.h"

namespace shardstep {

RowBlock::RowBlock(uint32_t tensor, size_t dim, std::span<const int64_t> ids)
    : RowBlock(tensor, dim, Bytes::allocate(ids.size() * row_bytes(dim))) {
  std::copy(ids.begin(), ids.end(), payload_.at<int64_t>());
}

RowBlock RowBlock::parse(const JobSpec& spec, uint32_t tensor, uint32_t shard, Bytes payload) {
  check_ids(spec, tensor, shard, {});
  const size_t dim = row_dim(spec.tensors[tensor]);
  expect(payload.size() % row_bytes(dim) == 0, "rows have the wrong size");
  RowBlock block(tensor, dim, std::move(payload));
  check_ids(spec, tensor, shard, block.ids());
  return block;
}

std::vector<std::vector<RowBlock>> regroup_rows(std::span<const std::vector<RowBlock>> lists,
                                                size_t shards) {
  struct Group {
    size_t dim = 0;
    std::vector<std::pair<int64_t, const float*>> rows;
  };
  std::map<std::pair<uint32_t, uint32_t>, Group> groups;  // By shard and tensor.
  for (const std::vector<RowBlock>& list : lists) {
    for (const RowBlock& block : list) {
      for (size_t i = 0; i < block.size(); ++i) {
        Group& group = groups[{shard_of_row(block.ids()[i], shards), block.tensor()}];
        group.dim = block.dim();
        group.rows.emplace_back(block.ids()[i], block.row(i));
      }
    }
  }
  std::vector<std::vector<RowBlock>> regrouped(shards);
  for (auto& entry : groups) {
    const std::pair<uint32_t, uint32_t> key = entry.first;
    Group& group = entry.second;
    std::sort(group.rows.begin(), group.rows.end());
    std::vector<int64_t> ids;
    ids.reserve(group.rows.size());
    for (const auto& [id, row] : group.rows) ids.push_back(id);
    auto next = group.rows.begin();
    in_blocks(ids, group.dim, [&](std::span<const int64_t> some) {
      const RowBlock& block = regrouped[key.first].emplace_back(key.second, group.dim, some);
      for (size_t i = 0; i < some.size(); ++i)
        std::copy_n((next++)->second, group.dim, block.row(i));
    });
  }
  return regrouped;
}

void check_ids(const JobSpec& spec, uint32_t tensor, uint32_t shard, std::span<const int64_t> ids) {
  expect(tensor < spec.tensors.size() && has_rows(spec.tensors[tensor]),
         "rows are of a tensor that has none");
  const auto is_here = [&](int64_t id) { return shard_of_row(id, spec.addresses.size()) == shard; };
  expect(std::adjacent_find(ids.begin(), ids.end(), std::greater_equal<>()) == ids.end() &&
             std::all_of(ids.begin(), ids.end(), is_here),
         "rows are out of order, or of another shard");
  expect(ids.empty() || spec.tensors[tensor].kind == TensorKind::Table ||
             (ids.front() >= 0 && ids.back() < spec.tensors[tensor].shape[0]),
         "a row is past the end of its tensor");
}

}  // namespace shardstep
