#pragma once

#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <vector>

#include <zmq.hpp>

#include "common/net/channel.h"
#include "worker/core/host/host_mail.h"

namespace shardstep {

/// The same in two processes that could share memory, unless a launcher has them on different
/// nodes.
/// 0 where a sandbox hides that, or allows no Unix socket.
uint64_t host_id();

/// A worker's connections to the other ranks of its host: a Unix socket to each, with payloads in
/// shared memory. Nothing but its destructor blocks.
class HostLinks {
 public:
  /// Gets each message in order, and then nothing when that rank has gone.
  using Deliver = std::function<void(uint32_t rank, std::optional<Message>)>;

  /// Starts listening. Throws UnavailableError.
  HostLinks(Epoch epoch, uint32_t rank, std::shared_ptr<SharedBudget> budget);
  HostLinks(const HostLinks&) = delete;
  HostLinks& operator=(const HostLinks&) = delete;
  /// Gives what is queued a moment to leave, since the others may need it to finish.
  ~HostLinks();

  /// Every rank of `host` is listening by now. Only the first call counts.
  void connect(const HostGroup& host, const Deliver& deliver);
  void add_poll_items(std::vector<zmq::pollitem_t>& items);
  /// `items` are all of them, as polled. Throws Error if a rank is at fault.
  void read(std::span<const zmq::pollitem_t> items, const Deliver& deliver);
  void send(std::vector<std::pair<uint32_t, Message>> messages);

 private:
  struct Link {
    /// Null until the rank has dialled.
    std::shared_ptr<ShmLink> socket;
    std::optional<Channel> channel;
    std::deque<Message> unsent;
    /// The rest of the message that is leaving, and as much as has come of the next.
    Bytes leaving;
    Bytes arriving;
    size_t arrived = 0;
    /// Its place among the poll items.
    std::optional<size_t> item;
  };

  void open(uint32_t rank, std::shared_ptr<ShmLink> socket);
  void accept();
  /// Returns false once the rank has gone.
  bool read(uint32_t rank, Link& link, const Deliver& deliver);
  static void flush(Link& link);

  Epoch epoch_;
  uint32_t rank_;
  ShmListener listener_;
  bool is_connected_ = false;
  std::map<uint32_t, Link> links_;
  /// Accepted, and yet to say who they are.
  std::vector<std::shared_ptr<ShmLink>> callers_;
  Bytes room_ = Bytes::allocate(ShmLink::kPacketBytes);
  BytePool pool_;
};

}  // namespace shardstep
