#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "storage/checkpoint/catalog.h"
#include "storage/checkpoint/part.h"
#include "storage/checkpoint/redundant_part.h"

namespace shardstep {

/// All parts of a checkpoint, read as one. It goes on working if they are pruned meanwhile. Every
/// call, and every stream that it gives, throws DataError. A stream must not outlive it.
class CheckpointReader {
 public:
  /// Refuses a missing shard, and parts that were not saved together. It does not look for a mark.
  /// `warn` hears of each copy of a part that fails, if another can be read in its place.
  explicit CheckpointReader(const StoredCheckpoint& stored,
                            const RedundantPart::Warn& warn = nullptr);

  /// Shard 0's, with an `index` that covers all shards. The values of `progress.states` are empty.
  const PartHeader& header() const { return header_; }
  const std::vector<TensorSpec>& tensors() const { return header_.spec.tensors; }
  /// `job "name" at step 500`, for messages.
  std::string label() const;

  /// What is stored of a tensor: kRows, or kWeights and its state arrays, or nothing if it is
  /// Local.
  std::vector<int> arrays(uint32_t tensor) const;
  /// A whole array from its first element to its last.
  Stream<Run> runs(uint32_t tensor, int array) const;
  uint64_t row_count(uint32_t tensor) const;
  /// All of a tensor's rows, in rising order of id.
  Stream<StoredRows> rows(uint32_t tensor) const;
  std::string state_value(size_t index) const { return parts_.front()->state_value(index); }

  /// All runs and rows, in the order that PartWriter takes.
  void read_all(const std::function<void(const Run&)>& on_run,
                const std::function<void(const RowSpan&)>& on_rows) const;

 private:
  /// Stands in for elements from `first` up to at most `end` that no part holds.
  Run fill_gap(uint32_t tensor, int array, uint64_t first, uint64_t end) const;

  std::vector<std::unique_ptr<RedundantPart>> parts_;
  PartHeader header_;
};

}  // namespace shardstep
