#pragma once

#include <deque>
#include <map>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "worker/core/net/client_events.h"
#include "worker/core/net/link_window.h"

namespace shardstep {

/// A worker's pieces of collectives, from when they are handed over until they are answered. Only
/// a result makes room in a shard's window, so a rank that is ahead cannot fill a server's memory.
class ReduceQueue {
 public:
  /// The pieces that it is given are placed for `own_shards`.
  ReduceQueue(const JobSpec& spec, size_t own_shards);

  /// One that `is_held` keeps its place, and waits there for release(). Returns its shard.
  size_t add(OutgoingPiece piece, bool is_held, Time now);
  /// Returns its shard.
  size_t release(const PieceKey& key, Bytes payload, bool wants_result);
  /// The next piece that may go to this shard.
  std::optional<OutgoingPiece> take(size_t shard, Time now);
  /// Remembers a piece that take() gave, as it has left, until no rank can lack its result.
  void keep(OutgoingPiece piece);
  /// Those that have left, and have had no answer from their shard.
  std::vector<msg::PieceRef> unanswered() const;
  /// For another run, of so many shards, in which those that are `wanted` go again.
  void restart(size_t shards, std::span<const msg::PieceRef> wanted);
  /// Whether any of those has yet to leave.
  bool has_repeats() const { return repeats_ > 0; }
  /// Returns false if the piece has been answered before. Throws ProtocolError unless it fits one
  /// that was sent there.
  bool on_answer(size_t shard, const PieceKey& key, size_t bytes, Time now);
  /// The piece has its result.
  void finish(const PieceKey& key);
  /// Returns how many pieces were added since it was last called.
  uint64_t end_round();

  bool empty() const { return calls_.empty(); }
  uint64_t pieces() const { return pieces_; }
  /// All but the round.
  msg::CollectiveActivity activity(Time now) const;

 private:
  struct Sent {
    uint64_t cost = 0;
    uint32_t result_bytes = 0;
    Time time;
    bool is_repeat = false;
  };
  struct Held {
    size_t shard = 0;
    /// Set once it is released.
    std::optional<Bytes> payload;
    bool wants_result = false;
  };
  struct Lane {
    /// Its bytes are those of cost_of().
    LinkWindow window;
    /// By group. None is empty.
    std::map<uint64_t, std::deque<OutgoingPiece>> waiting;
    std::map<PieceKey, Sent> sent;
  };
  struct Call {
    msg::CollectiveCall description;
    Time began;
    Duration timeout{};
    uint64_t unanswered = 0;
  };

  struct Kept {
    OutgoingPiece piece;
    uint64_t turn = 0;
    bool is_answered = false;
  };

  /// After a move, a piece's own `shard` is of the servers that the job had.
  size_t shard_for(const PieceKey& key, size_t own) const;

  /// As the training thread counts them.
  size_t own_shards_;
  uint64_t window_;
  uint64_t limit_;
  /// By shard.
  std::vector<Lane> lanes_;
  std::map<PieceKey, Held> held_;
  std::map<PieceKey, Kept> kept_;
  uint64_t turns_ = 0;
  size_t repeats_ = 0;
  BytePool copies_;
  /// By group and sequence.
  std::map<std::pair<uint64_t, uint64_t>, Call> calls_;
  std::optional<msg::CollectiveCall> last_call_;
  uint64_t call_count_ = 0;
  uint64_t pieces_ = 0;
};

}  // namespace shardstep
