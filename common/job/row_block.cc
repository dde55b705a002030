#include "common/job/row_block.h"

#include <algorithm>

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
