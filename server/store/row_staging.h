#pragma once

#include <vector>

#include "common/job/row_block.h"
#include "common/wire/message.h"
#include "server/store/shard_layout.h"

namespace shardstep {

/// The rows that one slot has pushed to a shard in one round. Only its newest attempt counts.
class RowStaging {
 public:
  /// Throws ProtocolError.
  void add(const ShardLayout& layout, const msg::PushRows& push, Bytes payload) {
    if (push.attempt > attempt_) *this = RowStaging(push.attempt);
    if (push.attempt < attempt_ || complete_) return;
    complete_ = push.last;
    if (push.last) return;
    RowBlock block = RowBlock::parse(*layout.spec, push.tensor, layout.shard, std::move(payload));
    expect(block.size() > 0, "a push has no rows");
    // Blocks come in order, so one that does not follow the last has been here before.
    if (blocks_.empty() || std::pair(block.tensor(), block.ids().front()) >
                               std::pair(blocks_.back().tensor(), blocks_.back().ids().back())) {
      blocks_.push_back(std::move(block));
    }
  }

  explicit RowStaging(uint32_t attempt = 0) : attempt_(attempt) {}
  bool has_all_of(uint32_t attempt) const { return complete_ && attempt == attempt_; }
  std::vector<RowBlock> take() { return std::exchange(blocks_, {}); }

 private:
  uint32_t attempt_;
  bool complete_ = false;
  std::vector<RowBlock> blocks_;
};

}  // namespace shardstep
