#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <span>

#include "common/job/hyperparameters.h"
#include "common/job/rows.h"
#include "server/embedding/row_rule.h"

namespace shardstep {

/// The rows of all tables at one moment. Any one thread may read it, while the TableSet changes
/// and after it is gone.
class RowSnapshot {
 public:
  virtual ~RowSnapshot() = default;
  /// Every row that was ever written, in rising order of tensor and id.
  virtual void read_all(const std::function<void(const RowSpan&)>& on_rows) = 0;
};

/// One shard's rows of a job's Sparse and Table tensors. Hot rows are in memory, and the rest in a
/// scratch RocksDB. Where a row is changes no result. A row never written is a function of its
/// tensor's seed and its id.
///
/// Tensors are numbered as in the manifest. One thread at a time may call it. Calls throw DataError
/// if the disk fails. That call may have changed some of its rows, each of them wholly. After a
/// failed write no row is read or changed any more, but snapshot() still has them all.
class TableSet {
 public:
  struct Options {
    /// For hot rows, their index, the undo log and what a snapshot holds, over all tables. A call
    /// may pass it by some hundred rows while it runs. Once rows spill, RocksDB takes up to about
    /// 80 MiB more, and what its indexes need past that comes out of this budget.
    uint64_t memory_bytes = 0;
    /// Made when first needed, and removed when the set and its snapshots are gone. What a killed
    /// process left in it is removed at once. Sets may share it, but nothing else may.
    std::filesystem::path scratch;
  };
  /// Since the start. A lookup of a row that was never written is neither a hit nor a miss. Nor
  /// is a change to a row in memory that was last read, since the read has counted.
  struct Counters {
    uint64_t hits = 0;
    uint64_t misses = 0;
    uint64_t rows = 0;
    /// What counts against Options.memory_bytes now.
    uint64_t memory_bytes = 0;
  };

  /// Throws UsageError for a tensor without columns, or whose optimizer is not one for rows.
  TableSet(const JobSpec& spec, const Options& options);
  ~TableSet();

  /// Writes row_dim() weights for each id to `out`. It makes no row.
  void read_weights(uint32_t tensor, std::span<const int64_t> ids, float* out);
  /// As read_weights(), for whole stored rows, of row_width() floats.
  void read_rows(uint32_t tensor, std::span<const int64_t> ids, float* out);
  /// Sets stored rows, whose ids are distinct.
  void write_rows(const RowSpan& rows);

  /// Applies the tensor's optimizer to the rows `ids`, which are distinct, with row_dim() gradients
  /// for each. `count` is the tensor's update number, from 1. Unless `out` is null, it gets the new
  /// weights. It ignores the settings that unsupported_for_rows() names.
  void step(uint32_t tensor, const Hyperparameters& settings, uint64_t count,
            std::span<const int64_t> ids, const float* gradients, float* out);

  /// From now on remembers what each row was before it first changes, and forgets what it
  /// remembered before.
  void keep_version();
  /// Puts the rows back as they were at keep_version(). A row that was made since stays, with the
  /// values that it would have had unwritten.
  void revert();
  /// After a step: readies memory, in the background, for as many new rows as that one made.
  void prepare_for_growth();
  /// The rows as they are, or with `kept` as they were at keep_version(). It copies the ids in
  /// memory, and a row only when it is about to change.
  std::unique_ptr<RowSnapshot> snapshot(bool kept);

  Counters counters() const;

 private:
  struct State;
  std::shared_ptr<State> state_;
};

}  // namespace shardstep
