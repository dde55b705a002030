#pragma once

#include "server/store/row_store.h"
#include "server/store/shard_contents.h"

namespace shardstep {

/// A shard's weights and optimizer state, and the way in which pushes change them.
class WeightStore {
 public:
  virtual ~WeightStore() = default;

  /// Throws ProtocolError if the worker is at fault.
  virtual void on_worker_message(uint32_t seat, uint64_t identity, Message& message) = 0;
  virtual void on_worker_gone(uint32_t seat) = 0;
  /// Throws if the task failed.
  virtual void on_task_done(ChunkTask task) = 0;

  /// The newest version that is whole: see Save in wire.fbs.
  virtual uint64_t version() const = 0;
  /// Null if the version is gone, or is not finished.
  virtual const ShardContents* contents(uint64_t version) const = 0;
};

/// The chunk that a push is for. Throws ProtocolError unless it fits this shard.
const Chunk& checked_chunk(const ShardLayout& layout, const msg::Push& push, const Bytes& payload);

/// The payload of `data`, which it completes. With `has_base` the receiver has `values.base`.
Bytes weights_to_send(const ShardLayout& layout, const ChunkValues& values, bool has_base,
                      msg::Data& data);

/// Answers a Fetch of a state array.
void send_state(const ShardContext& context, RowStore& rows, const ShardContents& contents,
                uint32_t seat, const msg::Fetch& request);

}  // namespace shardstep
