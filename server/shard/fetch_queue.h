#pragma once

#include <map>
#include <vector>

#include "server/shard/weight_store.h"

namespace shardstep {

/// Answers Fetch for a SyncStore. A fetch waits until its round has begun and nothing is changing.
/// An elastic job's worker gets only the chunks that have changed since its last one.
class FetchQueue {
 public:
  /// The arguments must outlive it.
  FetchQueue(const ShardContext& context, RowStore& rows)
      : context_(context), rows_(rows), changed_at_(context.layout.chunk_ids().size()) {}

  void add(uint32_t seat, const msg::Fetch& request) { waiting_[seat] = request; }
  void forget(uint32_t seat);
  /// A chunk, by Chunk::index_in_shard, has new weights from `round` on.
  void set_changed(uint32_t index, uint64_t round) { changed_at_[index] = round; }
  /// `contents` are those of `round`, which follows the round that ended with `last`.
  void serve(uint64_t round, const ShardContents& contents, const msg::Done& last);

 private:
  void send_weights(uint32_t seat, uint64_t round, const ShardContents& contents);

  const ShardContext& context_;
  RowStore& rows_;
  std::vector<uint64_t> changed_at_;
  // By seat.
  std::map<uint32_t, msg::Fetch> waiting_;
  std::map<uint32_t, uint64_t> sent_round_;
};

}  // namespace shardstep
