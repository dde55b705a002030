#pragma once

#include <span>

#include "common/job/rows.h"
#include "common/memory/bytes.h"

namespace shardstep {

/// Rows of one tensor as they travel: their ids, rising, and then row_dim() floats for each.
class RowBlock {
 public:
  /// With room for the values.
  RowBlock(uint32_t tensor, size_t dim, std::span<const int64_t> ids);
  /// From a peer. Throws ProtocolError unless it has rows of `tensor` that belong to `shard`.
  static RowBlock parse(const JobSpec& spec, uint32_t tensor, uint32_t shard, Bytes payload);
  /// How many rows to put in one.
  static size_t capacity(size_t dim) { return (size_t{4} << 20U) / row_bytes(dim); }

  uint32_t tensor() const { return tensor_; }
  size_t dim() const { return dim_; }
  size_t size() const { return payload_.size() / row_bytes(dim_); }
  std::span<const int64_t> ids() const { return {payload_.at<int64_t>(), size()}; }
  std::span<float> values() const {
    return {payload_.at<float>(size() * sizeof(int64_t)), size() * dim_};
  }
  float* row(size_t i) const { return values().data() + i * dim_; }
  const Bytes& payload() const { return payload_; }

 private:
  RowBlock(uint32_t tensor, size_t dim, Bytes payload)
      : tensor_(tensor), dim_(dim), payload_(std::move(payload)) {}
  static size_t row_bytes(size_t dim) { return sizeof(int64_t) + dim * sizeof(float); }

  uint32_t tensor_;
  size_t dim_;
  Bytes payload_;
};

/// Throws ProtocolError unless `ids` rise, and are rows of `tensor` that belong to `shard`.
void check_ids(const JobSpec& spec, uint32_t tensor, uint32_t shard, std::span<const int64_t> ids);

/// The same rows for another number of shards: one list for each, in the order of tensors and ids.
std::vector<std::vector<RowBlock>> regroup_rows(std::span<const std::vector<RowBlock>> lists,
                                                size_t shards);

/// Calls `visit` with `ids` in pieces that each fit a RowBlock.
template <typename Visit>
void in_blocks(std::span<const int64_t> ids, size_t dim, Visit visit) {
  const size_t most = RowBlock::capacity(dim);
  for (size_t first = 0; first < ids.size(); first += most) {
    visit(ids.subspan(first, std::min(most, ids.size() - first)));
  }
}

}  // namespace shardstep
