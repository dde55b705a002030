#pragma once

#include <functional>
#include <map>
#include <unordered_map>
#include <vector>

#include "common/net/channel.h"
#include "server/node/node.h"
#include "server/runtime/authenticator.h"
#include "server/runtime/connection_budget.h"

namespace shardstep {

/// The connections that a server has accepted. It turns them into the Node's peers, of which each
/// is one connection or the several of a Channel, and cuts off any that does not read.
class PeerConnections {
 public:
  /// Starts listening, and fills in the port if it was 0. `shm_listener` may be null. It and
  /// `context` must outlive this. Throws UnavailableError.
  PeerConnections(zmq::context_t& context, Address& address, const Access& access,
                  size_t connection_limit, const ShmListener* shm_listener);

  using Deliver = std::function<void(Peer, Message)>;

  static constexpr size_t kPollItems = 4;
  void add_poll_items(std::vector<zmq::pollitem_t>& items);
  /// When serve() has work even if no item is ready.
  std::optional<Time> next_tick() const;
  /// Gives `deliver` the messages that have arrived, and tells `node` of peers that are at fault
  /// or gone.
  void serve(std::span<const zmq::pollitem_t> items, Node& node, const Deliver& deliver);
  void send(Peer to, Message message);

  bool shares_memory() const { return !shm_links_.empty(); }
  bool shares_memory_with(Peer peer);
  void describe(ServerStatus& status) const;

 private:
  struct ChannelPeer {
    Channel channel;
    /// The first stands for all.
    std::vector<Peer> connections;
  };
  struct Outgoing {
    std::shared_ptr<Backlog> backlog = std::make_shared<Backlog>();
    bool is_cut_off = false;
    /// Since its last Fetch. It has not asked for them, and so need not have read them yet.
    uint64_t preview_bytes = 0;
  };

  void on_frames(Peer connection, Frames frames, Node& node, const Deliver& deliver);
  ChannelPeer& channel_peer_for(Peer connection, const wire::ChannelHeaderT& channel_header);
  ChannelPeer* channel_peer_of(Peer connection);
  Peer peer_for(Peer connection);
  /// False for a peer that is not reading its answers. `message` is null if it does not decode.
  bool may_speak(Peer connection, const Message* message, Node& node);
  void transmit(Peer connection, const Message& message);
  void read_connection_events(Node& node);
  void accept_shm_links();
  /// Finds the channels and shared-memory links that have closed.
  void sweep();

  Authenticator authenticator_;
  zmq::socket_t router_;
  SocketMonitor monitor_;
  const ShmListener* shm_listener_;
  AcceptedConnections connections_;
  ThrottledLog log_;
  /// By channel, and each connection's channel.
  std::map<uint64_t, ChannelPeer> channel_peers_;
  std::unordered_map<Peer, uint64_t> channels_;
  /// Each is kept until its worker closes it, which may be long after its channel has gone.
  std::vector<std::shared_ptr<ShmLink>> shm_links_;
  std::unordered_map<Peer, Outgoing> outgoing_;
  /// Connections that a send found gone. What they sent before is read first.
  std::vector<Peer> gone_;
  Time next_sweep_;
};

}  // namespace shardstep
