#pragma once

#include <deque>
#include <map>
#include <optional>
#include <vector>

#include "common/job/row_block.h"
#include "server/embedding/table_set.h"
#include "server/optim/chunk_task.h"
#include "server/store/shard_layout.h"

namespace shardstep {

/// What one round does to a shard's rows.
struct RowUpdate {
  std::shared_ptr<const RoundPlan> plan;
  /// One list for each of the decision's contributions.
  std::vector<std::vector<RowBlock>> inputs;
  /// The optimizer's state before the round.
  StateIndex index;

  /// By tensor: each touched row once, with its summed gradient.
  std::map<uint32_t, RowBlock> sums;
  ExactSum squares;
};

/// The arithmetic on a shard's rows, and a log of which rows of its Sparse tensors have changed.
/// It may wait for the disk, so only I/O tasks of one lane use it.
class RowEngine {
 public:
  RowEngine(ShardLayout layout, TableSet::Options options)
      : layout_(std::move(layout)), options_(std::move(options)) {}

  TableSet& tables();

  /// Fills in `sums`, and with `measure` also `squares`. Throws DataError if a sum is not finite.
  void sum(RowUpdate& update, bool measure) const;
  // `clock` rises with each of these two.
  void step(const RowUpdate& update, float clip_factor, uint64_t clock);
  /// For SetWeights and SetState.
  void set(const RowUpdate& update, uint64_t clock);

  /// These append to `out`. `array` is a state array's number, or -1 for the weights.
  void read(uint32_t tensor, std::span<const int64_t> ids, int array, std::vector<RowBlock>& out);
  /// The Sparse tensors' rows that have changed after `since`, or all of them.
  void read_changed(std::optional<uint64_t> since, std::vector<RowBlock>& out);
  /// A Sparse tensor's rows on this shard.
  std::vector<int64_t> all_ids(uint32_t tensor) const;

 private:
  struct Change {
    uint64_t clock;
    uint32_t tensor;
    std::vector<int64_t> ids;
  };

  void overwrite(const RowBlock& block, int array);
  void log(uint64_t clock, const RowBlock& changed);

  ShardLayout layout_;
  TableSet::Options options_;
  std::optional<TableSet> tables_;
  /// Has every change after `log_begins_`.
  std::deque<Change> log_;
  uint64_t log_begins_ = 0;
  uint64_t logged_ids_ = 0;
};

}  // namespace shardstep
