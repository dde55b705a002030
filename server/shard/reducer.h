#pragma once

#include <map>
#include <memory>
#include <vector>

#include "common/wire/reduce.h"
#include "server/store/shard_context.h"

namespace shardstep {

/// One shard's part in a job's collectives. A piece goes back as soon as every member has sent its
/// share, without a word from the coordinator. Shares are combined in rank order, so the result
/// depends neither on timing nor on the number of servers.
class Reducer {
 public:
  /// `context` must outlive it.
  explicit Reducer(const ShardContext& context);

  /// For every rank's shares, and the results.
  static uint64_t bytes_needed(const JobSpec& spec) {
    return reduces(spec) ? (spec.world_size + 1) * reduce_limit(spec) : 0;
  }

  // These two throw ProtocolError if the worker is at fault.
  void add(uint32_t rank, const msg::Reduce& header, Bytes payload);
  void abstain(uint32_t rank, uint64_t below);
  void on_worker_gone(uint32_t rank) const;
  /// Throws if the task failed.
  void on_task_done(const ChunkTask& task);

 private:
  struct Share {
    Bytes payload;
    bool wants_result = false;
  };
  struct Piece {
    /// As its first sender had it.
    msg::Reduce header;
    uint32_t first_sender = 0;
    std::map<uint32_t, Share> shares;
    /// The members that it still waits for.
    size_t missing = 0;
  };

  void check(uint32_t rank, const msg::Reduce& header, const Bytes& payload) const;
  Piece& piece_for(uint32_t rank, const msg::Reduce& header);
  bool awaits(const Piece& piece, uint32_t rank) const;
  void report_absence(const Piece& piece, uint32_t rank) const;
  void report_mismatch(const Piece& piece, uint32_t rank, const msg::Reduce& header) const;
  void start(Piece& piece);
  void answer(const PieceKey& key, const Bytes& result);

  const ShardContext& context_;
  const uint64_t limit_;
  /// Only for its pools.
  std::shared_ptr<const RoundPlan> plan_;
  std::map<PieceKey, Piece> pieces_;
  // By rank.
  std::vector<uint64_t> unanswered_cost_;
  std::vector<uint64_t> abstains_below_;
};

}  // namespace shardstep
