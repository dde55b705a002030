#pragma once

#include <array>
#include <deque>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "server/store/row_engine.h"
#include "server/store/shard_contents.h"
#include "storage/checkpoint/part.h"

namespace shardstep {

struct LoadedShard {
  ShardContents contents{0, 0};
  /// Null for a job without rows.
  std::shared_ptr<RowEngine> rows;
  bool imported = false;
};

/// Builds a shard's ShardContents from a checkpoint. The checkpoint knows nothing of chunks, so
/// values may be in one server's part and belong to another: after a change of chunk size, say.
class CheckpointLoader {
 public:
  using Moves = std::vector<std::pair<msg::Misplaced, Bytes>>;

  /// `rows` is new.
  CheckpointLoader(ShardLayout layout, std::shared_ptr<RowEngine> rows);

  /// Takes the shard's own part, and reads its rows. Throws MismatchError if it is not of this job.
  /// This and read() throw what PartReader and TableSet do.
  void open(std::shared_ptr<const PartReader> part);
  /// Reads on, until the values that belong to other shards fill `window` bytes, and returns those.
  Moves read(uint64_t window);
  /// Whether read() has more to return.
  bool has_more() const { return !outgoing_.empty(); }
  const StateIndex& index() const { return contents_.index; }
  /// Takes in values from another shard's part.
  void add(const msg::Move& move, const Bytes& values);
  /// Throws DamageError if any value is missing.
  LoadedShard finish();

 private:
  void read_worker_state();
  /// Returns false at the end of the part.
  bool read_run();
  /// Adds what belongs to other shards to `outgoing_`.
  void place(const Run& run);
  Bytes& block(uint32_t index, int array);

  ShardLayout layout_;
  ShardContents contents_;
  std::shared_ptr<RowEngine> rows_;
  bool imported_ = false;
  /// Null once all of it has been read.
  std::shared_ptr<const PartReader> part_;
  /// For each of the part's tensors: its number in the job, if the job has it.
  std::vector<std::optional<uint32_t>> places_;
  size_t next_section_ = 0;
  Stream<Run> runs_;
  std::deque<Moves::value_type> outgoing_;
  /// Per tensor: the elements placed so far, of the weights and of each state array.
  std::vector<std::array<uint64_t, 1 + kStoredArrays>> placed_;
  /// The tensors that the checkpoint has.
  std::vector<bool> stored_;
};

}  // namespace shardstep
