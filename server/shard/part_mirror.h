#pragma once

#include <deque>
#include <functional>
#include <map>
#include <string>

#include "server/store/shard_context.h"

namespace shardstep {

/// Has a primary's backups keep its checkpoints too. A part goes as the bytes of its file, one
/// piece at a time, so a round's sums never wait behind more than one.
class PartMirror {
 public:
  /// Gets the first failure, or an empty text.
  using Then = std::function<void(const std::string&)>;

  /// `context` must outlive it.
  explicit PartMirror(const ShardContext& context);

  /// The part that is about to be written is of `position`. Backups that have no version to go on
  /// from are to load it.
  void seed(const Position& position);
  /// After seed(): has those backups load their own copy of a checkpoint, where that will do.
  void load(const CheckpointName& name, Then then);
  /// Follows the primary's own write, which has ended in `error`.
  void copy(const msg::Save& request, std::string error, Then then);
  /// The same for its own marks.
  void mark(const msg::Mark& request, std::string error, Then then);
  /// Throws ProtocolError if it is out of turn.
  void on_written(Peer from, const msg::Written& answer);

 private:
  struct Transfer {
    BackupLinks::Link* link = nullptr;
    /// The new checkpoint, and then the older ones.
    std::deque<CheckpointName> names;
    bool is_older = false;
    uint64_t offset = 0;
    enum class Awaited { kNothing, kPiece, kLastPiece, kLoad, kMark } awaited = Awaited::kNothing;
  };

  void begin(std::string error, Then then);
  void send_piece(Transfer& transfer);
  void send_load(Transfer& transfer);
  void next_part(Transfer& transfer);
  void finish(Transfer& transfer, const std::string& error);

  const ShardContext& context_;
  size_t piece_bytes_;
  std::map<Peer, Transfer> transfers_;
  /// The backups that are to load the part.
  std::set<Peer> seeding_;
  std::string error_;
  Then then_;
};

}  // namespace shardstep
