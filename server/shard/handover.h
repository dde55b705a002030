#pragma once

#include "server/shard/parked_copies.h"
#include "server/store/sync_store.h"

namespace shardstep {

/// Takes one copy of a shard over from the run before, and parks it for the run after.
class Handover {
 public:
  /// The arguments must outlive it.
  Handover(const ShardContext& context, SyncStore& store, RowStore& rows, ParkedCopies& parked)
      : context_(context), store_(store), rows_(rows), parked_(parked) {}

  /// Unless the source is memory, the store already has its contents. Throws PeerLostError if the
  /// parked copy has gone.
  void begin(const msg::Begin& request);
  void describe(msg::Describe description);
  /// Of the store's version. Null if there is none.
  const msg::Describe* description() const;
  void on_save(uint64_t serial) { serial_ = std::max(serial_, serial); }
  /// A checkpoint of this run makes useless whatever earlier ones have left.
  void on_mark(const msg::Mark& request);
  void on_end(const msg::End& request) { parked_.note_closed(context_.spec.name, request.closed); }
  /// Does nothing if the store has no savepoint. Neither it nor the rows may be used afterwards.
  void park(uint64_t reserved_bytes);

 private:
  const ShardContext& context_;
  SyncStore& store_;
  RowStore& rows_;
  ParkedCopies& parked_;
  uint64_t lineage_ = 0;
  uint64_t serial_ = 0;
  /// By version.
  std::map<uint64_t, msg::Describe> descriptions_;
};

}  // namespace shardstep
