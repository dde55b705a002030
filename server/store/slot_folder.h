#pragma once

#include <list>
#include <vector>

#include "server/store/push_staging.h"
#include "server/store/shard_context.h"

namespace shardstep {

/// Adds the delivered slots of an elastic step to a running sum, so that their pushes need not be
/// kept. It adds in slot order and as the step itself would, so the bits are the same.
///
/// Chunks are numbered by Chunk::index_in_shard.
class SlotFolder {
 public:
  /// The arguments must outlive it.
  SlotFolder(const ShardContext& context, PushStaging& staging)
      : context_(context), staging_(staging), sums_(context.layout.chunk_ids().size()) {}

  /// The contributions fit the job. Throws ProtocolError if they are out of order.
  void add(msg::Fold fold);
  void on_task_done(ChunkTask task);

  bool is_busy(uint32_t chunk) const { return sums_[chunk].is_busy; }
  /// Empty if no slot had a gradient for it.
  const Bytes& sum(uint32_t chunk) const { return sums_[chunk].value; }
  void release(uint32_t chunk) { sums_[chunk].value = {}; }
  /// The round is over.
  void clear();

 private:
  struct Sum {
    Bytes value;
    bool is_busy = false;
    std::list<ChunkTask> waiting;
  };

  void start_next(Sum& sum);

  const ShardContext& context_;
  PushStaging& staging_;
  std::vector<Sum> sums_;
  uint32_t next_slot_ = 0;
};

}  // namespace shardstep
