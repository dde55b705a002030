#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <optional>

#include "worker/core/net/client_events.h"
#include "worker/core/net/link_window.h"

namespace shardstep {

/// The chunks that wait for room on the way to one shard. They leave in the order in which backward
/// made them, which is the same on every worker, so the shard can step each as soon as it comes. A
/// newer revision takes the place of one that has not left.
///
/// Until weights come back, a credit for their arrival makes room for more. From then on credits
/// would wait behind the weights, so the weights themselves do. That also keeps the workers
/// abreast.
class PushQueue {
 public:
  struct Departure {
    OutgoingChunk chunk;
    bool wants_credit = false;
  };

  explicit PushQueue(uint64_t chunk_bytes) : window_(LinkWindow::kFewestMessages * chunk_bytes) {}

  /// From now on the first layers leave first, so that they are also the first to come back.
  void favour_first_layers() { favours_first_layers_ = true; }
  /// An `urgent` chunk goes before all that are not.
  void add(OutgoingChunk chunk, bool urgent);
  /// The next chunk, if there is room for it.
  std::optional<Departure> take(Time now);
  /// The oldest departure that wanted credit has arrived.
  void credit(Time now);
  /// The chunk's new weights have come.
  void on_answer(uint32_t chunk);

  bool empty() const { return waiting_.empty(); }
  /// The round is over, or its slot is.
  void clear();
  uint64_t window() const { return window_.size(); }

 private:
  /// A departure that wants credit, and the bytes that it stands for.
  struct Marker {
    Time time;
    uint64_t bytes = 0;
  };
  /// Whether it can wait, and then its turn.
  using Place = std::pair<bool, uint64_t>;

  bool has_room() const;

  LinkWindow window_;
  std::deque<Marker> markers_;
  uint64_t unmarked_ = 0;
  bool favours_first_layers_ = false;
  std::map<Place, OutgoingChunk> waiting_;
  /// By chunk.
  std::map<uint32_t, Place> places_;
  uint64_t added_ = 0;
  uint64_t sent_ = 0;
  /// By chunk: `sent_` just after it left in this round.
  std::map<uint32_t, uint64_t> sent_at_;
  /// The highest of those whose weights have come.
  std::optional<uint64_t> answered_;
  /// How far beyond that it may be, for what left before the step was decided.
  uint64_t head_start_ = 0;
};

}  // namespace shardstep
