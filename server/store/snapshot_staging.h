#pragma once

#include <map>
#include <vector>

#include "server/store/shard_contents.h"
#include "server/store/shard_context.h"

namespace shardstep {

/// What workers that run the optimizer have sent one shard of their next snapshot. Its calls throw
/// ProtocolError for input that does not fit the job.
class SnapshotStaging {
 public:
  /// `context` must outlive it.
  explicit SnapshotStaging(const ShardContext& context) : context_(context) {}

  /// The memory that optimizer state takes, which is not known when the job starts: that of the
  /// largest snapshot so far, beside the two versions before it.
  uint64_t reserved_bytes() const { return kCopies * most_state_bytes_; }

  void add(uint32_t seat, const msg::SnapshotChunk& header, Bytes weights);
  /// Throws UnavailableError if the server has no room for it.
  void add(uint32_t seat, const msg::StateRun& header, Bytes values);

  /// Sends the backups what the seats of `adoption` have sent, as if it were all from seat 0.
  void forward(msg::AdoptSnapshot adoption) const;
  /// `last` with what the seats of `adoption` have sent.
  ShardContents take(msg::AdoptSnapshot adoption, ShardContents last);

 private:
  static constexpr uint64_t kCopies = 3;

  struct Share {
    /// By Chunk::index_in_shard.
    std::map<uint32_t, Bytes> weights;
    std::vector<Run> runs;
    uint64_t state_bytes = 0;
  };

  const ShardContext& context_;
  /// By seat.
  std::map<uint32_t, Share> shares_;
  uint64_t state_bytes_ = 0;
  uint64_t most_state_bytes_ = 0;
};

}  // namespace shardstep
