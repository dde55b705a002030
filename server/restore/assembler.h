#pragma once

#include <array>
#include <utility>
#include <vector>

#include "server/contents.h"
#include "server/share.h"
#include "storage/part.h"

namespace shardstep {

/// Builds a shard's Contents from a checkpoint. The checkpoint knows nothing of chunks, so values
/// may be in one server's part and belong to another: after a change of chunk size, say.
class Assembler {
 public:
  using Moves = std::vector<std::pair<msg::Misplaced, Bytes>>;

  explicit Assembler(Share share);

  /// Takes in the shard's own part, and returns the values that belong to other shards. Throws
  /// MismatchError if it is not of this job, and DataError if it is damaged.
  Moves read(const PartReader& part);
  /// Takes in values from another shard's part.
  void add(const msg::Move& move, const Bytes& values);
  /// Throws DataError if any value is missing.
  Contents finish();

 private:
  void place(const Run& run, Moves& moves);
  Bytes& block(uint32_t index, int array);

  Share share_;
  Contents contents_;
  /// Per tensor: the elements placed so far, of the weights and of each state array.
  std::vector<std::array<uint64_t, 1 + kStateArrays>> placed_;
  /// The tensors that the checkpoint has.
  std::vector<bool> stored_;
};

}  // namespace shardstep
