#pragma once

#include <map>
#include <memory>
#include <optional>

#include "common/net/shm_link.h"

namespace shardstep {

/// A smaller payload is no slower in a frame.
constexpr size_t kSmallestShmRef = size_t{16} << 10U;

/// One end of the traffic between a worker and a shard, where that is more than one connection
/// carries. To the state machines it is one ordered stream of whole messages, whichever connection
/// each took and wherever its payload lay.
class Channel {
 public:
  /// `shm_link` is null unless memory may be shared.
  Channel(uint64_t id, std::shared_ptr<ShmLink> shm_link)
      : id_(id), shm_link_(std::move(shm_link)) {}

  /// Whether both ends have a shared-memory link.
  bool shares() const { return shm_link_ && peer_shares_; }

  /// Readies the next message to go, and returns which of `connections` it is to take.
  size_t dispatch(Message& message, size_t connections);
  /// A message that the other end only takes as a sign of its connection.
  Message probe() const;

  /// Takes a message that has a channel header. These two throw Error if the peer is at fault.
  void arrive(Message message);
  /// The next in order, once it has arrived.
  std::optional<Message> next();

 private:
  uint64_t id_;
  std::shared_ptr<ShmLink> shm_link_;
  bool peer_shares_ = false;
  uint64_t dispatched_ = 0;
  uint64_t payloads_ = 0;
  uint64_t delivered_ = 0;
  /// By sequence.
  std::map<uint64_t, Message> early_;
};

}  // namespace shardstep
