#pragma once

#include <deque>
#include <functional>
#include <optional>
#include <vector>

#include "server/protocol/run_context.h"

namespace shardstep {

/// A primary's connections to its backups. It has none in a job without replicas.
class BackupLinks {
 public:
  struct Link {
    Peer peer = 0;
    /// In the server list.
    uint32_t place = 0;
    /// Whether it has a version to go on from, or is being sent one.
    bool is_seeded = false;
    uint64_t answers = 0;
  };

  /// `out` must outlive it.
  explicit BackupLinks(const RunContext& out) : out_(out) {}

  /// Dials the backups of `shard`, and calls `then` once each has taken up `begin`.
  void connect(uint32_t shard, const msg::Begin& begin, std::function<void()> then);
  void hang_up();

  bool empty() const { return links_.empty(); }
  std::vector<Link>& links() { return links_; }
  const std::vector<Link>& links() const { return links_; }
  /// Null if `peer` is no backup.
  const Link* find(Peer peer) const;

  template <typename Body>
  void send(const Body& body, const Bytes& payload = {}) const {
    for (const Link& link : links_) out_.send(link.peer, body, payload);
  }
  /// Follows a message that Replicated answers. `then` is called once every backup has.
  void await(std::function<void()> then);
  /// Throws ProtocolError if it is out of turn.
  void on_replicated(Peer from);
  /// One that has yet to answer, or null.
  const Link* late() const;

 private:
  void release();

  const RunContext& out_;
  std::vector<Link> links_;
  std::deque<std::function<void()>> waiting_;
  uint64_t released_ = 0;
};

}  // namespace shardstep
