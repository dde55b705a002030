#pragma once

#include <cstdint>
#include <deque>
#include <optional>
#include <unordered_map>

#include "worker/core/client_events.h"

namespace shardstep {

/// The chunks that wait for credit on the way to one shard, first come first served. A newer
/// revision takes the place of one that has not left.
class PushQueue {
 public:
  explicit PushQueue(uint64_t window) : window_(window) {}

  void add(OutgoingChunk chunk) {
    const uint32_t id = chunk.chunk;
    if (waiting_.insert_or_assign(id, std::move(chunk)).second) order_.push_back(id);
  }

  /// The next chunk, if there is credit for it.
  std::optional<OutgoingChunk> take() {
    if (order_.empty() || in_transit_ >= window_) return std::nullopt;
    OutgoingChunk chunk = std::move(waiting_.extract(order_.front()).mapped());
    order_.pop_front();
    in_transit_ += chunk.payload.size();
    return chunk;
  }

  bool empty() const { return order_.empty(); }
  void credit(uint64_t bytes) { in_transit_ -= std::min(bytes, in_transit_); }

  void clear() {
    order_.clear();
    waiting_.clear();
  }

 private:
  uint64_t window_;
  uint64_t in_transit_ = 0;
  std::deque<uint32_t> order_;
  std::unordered_map<uint32_t, OutgoingChunk> waiting_;
};

}  // namespace shardstep
