#pragma once

#include <deque>
#include <optional>

#include "common/net/channel.h"
#include "common/net/reconnecting_socket.h"
#include "worker/core/net/link_listener.h"
#include "worker/core/settings/settings.h"

namespace shardstep {

/// A link to a server, on ZeroMQ. It begins as one connection. One that leads to a shard
/// becomes a Channel when the job opens, if the server shares memory or there are to be more.
class ServerLink {
 public:
  /// `index` is its user's number for it. The first two must outlive it.
  ServerLink(zmq::context_t& context, const Settings& settings, size_t index, const Address& server,
             std::shared_ptr<SharedBudget> budget);

  /// Adds those of each connection.
  void add_poll_items(std::vector<zmq::pollitem_t>& items);
  /// Gives `user` what has come. `items` are all of them, as polled.
  void read(std::span<const zmq::pollitem_t> items, LinkListener& user);
  void send(Message message);

  /// Where payloads go that the server is to read in place. Nothing while it cannot.
  std::optional<BytePool> shared_pool() const {
    return channel_ && channel_->shares() ? std::optional(pool_) : std::nullopt;
  }

 private:
  /// Returns true if there is nothing more to read.
  bool read_messages(ReconnectingSocket& link, LinkListener& user);
  void read_news(ReconnectingSocket& link, LinkListener& user) const;
  void open_channel();

  zmq::context_t& context_;
  const Settings& settings_;
  size_t index_;
  std::deque<ReconnectingSocket> links_;
  size_t first_item_ = 0;
  bool has_been_read_ = false;
  std::string shm_listener_;
  std::optional<Channel> channel_;
  /// It ends with the ServerLink, so a block that the server may still be reading is never used
  /// again.
  BytePool pool_;
};

}  // namespace shardstep
