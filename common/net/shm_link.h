#pragma once

#include <memory>
#include <optional>
#include <set>
#include <string>
#include <unordered_map>
#include <vector>

#include "common/memory/segment.h"
#include "common/wire/message.h"

namespace shardstep {

/// One end of a Unix socket between two processes of one user, through which each lends the other
/// blocks of its shared memory. The socket carries only the segments; references and their returns
/// travel in messages.
///
/// A lent block is not written until it is returned or the socket closes, and a borrower keeps the
/// socket open for as long as it has any. So however late a process reads, it reads what was sent.
class ShmLink {
 public:
  /// Null if there is no such listener in this network namespace, or it is another user's.
  static std::shared_ptr<ShmLink> knock(const std::string& shm_listener, uint64_t channel);
  explicit ShmLink(Descriptor socket);

  /// On the listener's side: the channel that was given to knock(), once that has arrived.
  std::optional<uint64_t> channel();
  bool is_closed() const;

  /// Nothing if `block` is not in shared memory, or cannot be lent now.
  std::optional<wire::ShmRef> lend(const Bytes& block);
  void take_back(uint64_t shm_ref) { lent_.erase(shm_ref); }

  /// The block is returned when the last copy of the result goes. Throws Error.
  Bytes borrow(const wire::ShmRef& shm_ref);
  std::vector<uint64_t> take_returns();

  // Two workers have no other connection, so their messages travel on the socket too, in packets.
  static constexpr size_t kPacketBytes = size_t{32} << 10U;
  enum class Status { kDone, kWouldBlock, kClosed };
  int fd() const;
  /// False if the socket is full or closed.
  bool send(const Bytes& packet) const;
  /// Shrinks `packet`, which has kPacketBytes, to what has come. Throws Error.
  Status receive(Bytes& packet);

 private:
  /// What borrowed blocks hold on to, on any thread.
  struct Counter;

  void receive_segments();

  std::shared_ptr<Counter> counter_;
  std::optional<uint64_t> channel_;
  uint64_t shm_refs_ = 0;
  std::unordered_map<uint64_t, Bytes> lent_;
  std::set<uint64_t> segments_sent_;
  std::unordered_map<uint64_t, std::shared_ptr<SharedSegment>> segments_received_;
};

/// Where a server takes shared-memory links. Its name is abstract, so it leaves no file behind.
class ShmListener {
 public:
  /// Throws UnavailableError.
  explicit ShmListener(std::string name = name_for(random_id()));
  static std::string name_for(uint64_t number);

  const std::string& name() const { return name_; }
  int fd() const { return socket_.get(); }
  /// The next caller of the same user, or null.
  std::shared_ptr<ShmLink> accept() const;

 private:
  std::string name_;
  Descriptor socket_;
};

}  // namespace shardstep
