#pragma once

#include <map>
#include <string>
#include <vector>

#include "worker/core/job/worker_state.h"

namespace shardstep {

/// The collectives that the ranks of one job make among themselves: small ones of integers, and
/// averages of chunks. Ranks that have joined take no part. Every other rank makes the same calls
/// in the same order, and `what` names the script's call for the error if one does not.
class JobCollectives {
 public:
  using Integers = std::vector<int64_t>;
  struct Ticket {
    uint64_t sequence = 0;
    size_t count = 0;
  };

  /// `worker` must outlive it.
  explicit JobCollectives(WorkerState& worker) : worker_(worker) {}

  Ticket start(const std::string& what, Combiner combiner, const Integers& values);
  Integers finish(const Ticket& ticket);
  Integers all_reduce(const std::string& what, Combiner combiner, const Integers& values) {
    return finish(start(what, combiner, values));
  }

  /// Begins an average in which each chunk is sent at most once, in an order that all ranks share.
  void begin_chunks() { ++chunk_sequence_; }
  /// Null views count as zeros.
  void send_chunk(uint32_t chunk, std::span<const TensorView> gradients);
  /// In float32. Empty if no rank had any of it.
  Bytes average_of(uint32_t chunk);

  /// Leaves the others to it, until every rank has called this. Nothing may be under way.
  void abstain();

 private:
  // The lower group leaves first, so the small ones do not wait for the window.
  uint64_t integer_group() const { return 2 * joins_; }
  uint64_t chunk_group() const { return 2 * joins_ + 1; }
  size_t integers_per_piece() const { return worker_.spec.chunk_bytes / sizeof(int64_t); }
  void post(OutgoingPiece piece) const;

  WorkerState& worker_;
  uint64_t joins_ = 0;
  uint64_t integer_sequence_ = 0;
  uint64_t chunk_sequence_ = 0;
  /// For chunks that travel as bfloat16.
  BytePool pool_;
  /// By chunk, as in OutgoingPiece.
  std::map<uint32_t, Bytes> residuals_;
};

}  // namespace shardstep
