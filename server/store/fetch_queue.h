#pragma once

#include <map>
#include <set>
#include <vector>

#include "server/store/weight_store.h"

namespace shardstep {

/// Answers Fetch for a SyncStore. A fetch waits until its round has begun and nothing is changing.
/// An elastic job's worker gets only the chunks that have changed since its last one.
///
/// Such a worker may take previews: it is sent each chunk as soon as that is stepped, while the
/// pushes of others still arrive. The answer to its next fetch then only says that they were right.
class FetchQueue {
 public:
  /// The arguments must outlive it.
  FetchQueue(const ShardContext& context, RowStore& rows)
      : context_(context), rows_(rows), changed_at_(context.layout.chunk_ids().size()) {}

  void add(uint32_t seat, const msg::Fetch& request) { waiting_[seat] = request; }
  void forget(uint32_t seat);
  /// The step of `round` begins, or begins again.
  void begin_step(uint64_t round);
  /// A chunk, by Chunk::index_in_shard, has new `values` from the next round on.
  void on_change(uint32_t index, const ChunkValues& values);
  /// `contents` are those of `round`, which follows the round that ended with `last`.
  void serve(uint64_t round, const ShardContents& contents, const msg::Done& last);

 private:
  void send_weights(uint32_t seat, uint64_t round, const ShardContents& contents);

  const ShardContext& context_;
  RowStore& rows_;
  std::vector<uint64_t> changed_at_;
  /// What the step under way, or the last one, makes; its chunks so far; and the seats that get
  /// them.
  uint64_t previewed_round_ = 0;
  std::set<uint32_t> previewed_chunks_;
  std::set<uint32_t> audience_;
  std::set<uint32_t> takes_previews_;
  // By seat.
  std::map<uint32_t, msg::Fetch> waiting_;
  std::map<uint32_t, uint64_t> sent_round_;
};

}  // namespace shardstep
