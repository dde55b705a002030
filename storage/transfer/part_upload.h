#pragma once

#include <functional>

#include "storage/checkpoint/catalog.h"

namespace shardstep {

/// Takes the next bytes of a shard's part, which begin at `offset`. It may throw.
using PartSink = std::function<void(uint32_t shard, uint64_t offset, Bytes piece, bool is_last)>;

/// Gives `sink` the parts that a complete checkpoint has in so many `shards`, without writing a
/// file. If that is its own number they are its very bytes, and only those that are `wanted`.
/// Throws DataError, or what `sink` does.
void upload_checkpoint(StoredCheckpoint stored, uint32_t shards,
                       const std::function<bool(uint32_t)>& wanted, const PartSink& sink);

}  // namespace shardstep
