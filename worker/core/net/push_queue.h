#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <optional>

#include "common/base/clock.h"
#include "worker/core/net/client_events.h"

namespace shardstep {

/// The chunks that wait for credit on the way to one shard. The first layers leave first, so that
/// they are also the first to come back. A newer revision takes the place of one that has not left.
///
/// The window follows the link: twice what it carries in a round trip, as the credits measure
/// that. More would only wait in a socket, where nothing can overtake or replace it.
class PushQueue {
 public:
  struct Departure {
    OutgoingChunk chunk;
    bool wants_credit = false;
  };

  explicit PushQueue(uint64_t chunk_bytes);

  /// An `urgent` chunk goes before all that are not.
  void add(OutgoingChunk chunk, bool urgent);
  /// The next chunk, if there is credit for it.
  std::optional<Departure> take(Time now);
  /// The oldest departure that wanted credit has arrived.
  void credit(Time now);

  bool empty() const { return waiting_.empty(); }
  void clear() { waiting_.clear(); }
  uint64_t window() const { return window_; }

 private:
  /// A departure that wants credit, with the two counts as they were just after it.
  struct Marker {
    Time time;
    uint64_t sent = 0;
    uint64_t arrived = 0;
  };

  uint64_t smallest_window_;
  uint64_t window_;
  uint64_t sent_ = 0;
  uint64_t marked_ = 0;
  uint64_t arrived_ = 0;
  std::deque<Marker> markers_;
  Duration fastest_trip_ = Duration::max();
  /// In bytes a second: the best of late.
  double rate_ = 0;
  /// By whether it can wait, and then by chunk.
  std::map<std::pair<bool, uint32_t>, OutgoingChunk> waiting_;
};

}  // namespace shardstep
