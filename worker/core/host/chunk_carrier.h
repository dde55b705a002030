#pragma once

#include <map>
#include <memory>
#include <set>
#include <vector>

#include "common/job/placement.h"
#include "worker/core/host/host_mail.h"

namespace shardstep {

/// Sums a host's gradients for servers that step, as a state machine. Every rank hands each chunk
/// to its carrier, which adds them in rank order and pushes the sum.
///
/// A sum's revision is the sum of its parts' revisions. So it rises whenever a part is replaced,
/// and the coordinator can tell from the commits alone which sum counts.
class ChunkCarrier {
 public:
  struct Sum {
    uint32_t chunk = 0;
    uint32_t revision = 0;
    Bytes payload;
  };

  ChunkCarrier(std::shared_ptr<HostMail> mail, std::shared_ptr<const Placement> placement)
      : mail_(std::move(mail)), placement_(std::move(placement)) {}

  // This worker's own.
  void push(uint32_t chunk, uint32_t revision, Bytes gradient);
  /// Fills in its void_revision.
  void commit(msg::Commit& commit);
  /// Every shard has ended the round, so all that this worker carried back has been passed on.
  void finish();

  /// Takes a Push, Committed or Done. Throws ProtocolError.
  void on_message(uint32_t from, Message message);
  /// Whether it is this rank that brings the chunk over the link.
  bool carries(uint32_t rank, uint32_t chunk) const;
  /// A rank that has yet to finish() the round.
  std::optional<uint32_t> unfinished_rank() const;
  bool has_finished(uint32_t rank) const { return finished_.contains(rank); }
  /// Per chunk: of its last sum, or 0.
  std::vector<uint32_t> revisions() const;
  void begin_next_round();

  /// Those that are ready to be pushed.
  std::vector<Sum> take_sums() { return std::exchange(sums_, {}); }

 private:
  struct Part {
    uint32_t revision = 0;
    /// Empty for no gradient.
    Bytes payload;
    /// It is in no sum yet.
    bool is_fresh = false;
  };

  void add(uint32_t from, uint32_t chunk, uint32_t revision, Bytes payload);
  void on_committed(uint32_t from, const msg::Committed& news);
  void sum_if_ready(uint32_t chunk, std::vector<Part>& parts);

  std::shared_ptr<HostMail> mail_;
  std::shared_ptr<const Placement> placement_;
  BytePool pool_;
  uint64_t round_ = 0;
  uint32_t highest_revision_ = 0;
  /// By chunk, and then in rank order.
  std::map<uint32_t, std::vector<Part>> parts_;
  std::set<uint32_t> committed_;
  std::set<uint32_t> finished_;
  /// From ranks that have begun the next round.
  std::vector<std::pair<uint32_t, Message>> early_;
  std::vector<Sum> sums_;
};

}  // namespace shardstep
