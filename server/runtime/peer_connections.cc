#include "server/runtime/peer_connections.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <utility>

#include <fmt/format.h>

namespace shardstep {
namespace {

/// Messages read before the rest of the server has a turn.
constexpr int kRouterBatch = 256;
constexpr int kRouterLingerMs = 1000;
constexpr std::chrono::seconds kSweepInterval(1);
/// ZeroMQ tells of a closed connection a little before a send to it fails.
constexpr std::chrono::milliseconds kSweepAfterClosing(20);
constexpr uint64_t kMostUnreadBytes = uint64_t{16} << 20U;
/// Twice what a worker may have asked to be reduced, with the largest chunks.
constexpr uint64_t kMostUnreadResultBytes = uint64_t{16} * limits::kMaxChunkBytes;
/// What a Backlog counts for a preview beside its payload.
constexpr uint64_t kMostPreviewOverhead = 1024;
constexpr uint64_t kMostUnreadMessages = uint64_t{1} << 19U;
/// A worker names its channel as soon as it has connected, or else falls back to TCP.
constexpr size_t kMostUnnamedShmLinks = 8;

// A ROUTER names each connection with a zero byte and a 32-bit count, which serves as the Peer.
using Route = std::array<char, 1 + sizeof(uint32_t)>;

std::optional<Peer> peer_of(const std::string& route) {
  if (route.size() != sizeof(Route) || route[0] != 0) return std::nullopt;
  uint32_t number = 0;
  std::memcpy(&number, &route[1], sizeof number);
  return number;
}

Route route_of(Peer peer) {
  Route route{};
  const auto number = static_cast<uint32_t>(peer);
  std::memcpy(&route[1], &number, sizeof number);
  return route;
}

bool is_question(const Message& message) {
  // A deferred lookup follows a step's pushes, while their weights are already on the way back.
  const auto* lookup = message.as<msg::Lookup>();
  return lookup != nullptr ? !lookup->deferred : message.is(kQuestion);
}

}  // namespace

PeerConnections::PeerConnections(zmq::context_t& context, Address& address, const Access& access,
                                 size_t connection_limit, const ShmListener* shm_listener)
    : authenticator_(context, access, connection_limit),
      router_(make_router(context, access)),
      monitor_(context, router_,
               ZMQ_EVENT_ACCEPTED | ZMQ_EVENT_ACCEPT_FAILED | ZMQ_EVENT_DISCONNECTED),
      shm_listener_(shm_listener) {
  router_.set(zmq::sockopt::linger, kRouterLingerMs);
  listen(router_, address);
}

void PeerConnections::add_poll_items(std::vector<zmq::pollitem_t>& items) {
  items.insert(items.end(),
               {{router_.handle(), 0, ZMQ_POLLIN},
                monitor_.poll_item(),
                authenticator_.poll_item(),
                {nullptr, shm_listener_ != nullptr ? shm_listener_->fd() : -1, ZMQ_POLLIN}});
}

std::optional<Time> PeerConnections::next_tick() const {
  if (!gone_.empty()) return Time();
  return shm_links_.empty() && outgoing_.empty() && channel_peers_.empty()
             ? std::nullopt
             : std::optional(next_sweep_);
}

void PeerConnections::serve(std::span<const zmq::pollitem_t> items, Node& node,
                            const Deliver& deliver) {
  enum Item { kRouter, kMonitor, kGate, kShmListener };
  for (int i = 0; i < kRouterBatch; ++i) {
    auto frames = receive(router_, true);
    if (!frames) {
      for (const Peer connection : std::exchange(gone_, {})) {
        node.on_disconnect(peer_for(connection));
        const ChannelPeer* channel_peer = channel_peer_of(connection);
        if (channel_peer == nullptr) continue;
        const uint64_t id = channels_.at(connection);
        for (const Peer each : channel_peer->connections) channels_.erase(each);
        channel_peers_.erase(id);
      }
      break;
    }
    // Shardstep never names its own sockets.
    if (const auto connection = peer_of(frames->route))
      on_frames(*connection, std::move(*frames), node, deliver);
  }
  if (items[kMonitor].revents != 0 || items[kGate].revents != 0) read_connection_events(node);
  if (items[kGate].revents != 0) {
    const bool may_be_full = connections_.size() > authenticator_.connection_limit();
    authenticator_.answer(may_be_full ? connections_.count_clients() : connections_.size());
  }
  if (items[kShmListener].revents != 0) accept_shm_links();
  if (Clock::now() >= next_sweep_) sweep();
}

void PeerConnections::read_connection_events(Node& node) {
  while (const auto event = monitor_.next()) {
    if (event->kind == ZMQ_EVENT_DISCONNECTED) {
      connections_.remove(event->value);
      node.suspect_disconnect();
      next_sweep_ = std::min(next_sweep_, Clock::now() + kSweepAfterClosing);
    } else if (event->kind == ZMQ_EVENT_ACCEPTED) {
      if (const size_t closed = connections_.add(event->value); closed > 0) {
        log_.warn(fmt::format("closed {} idle connection(s), to keep within {} open files.", closed,
                              open_file_limit()));
      }
    } else if (event->value == EMFILE) {
      log_.warn(fmt::format(
          "turned away a connection, to keep within {} open files. If it was a worker's, raise "
          "that limit (ulimit -n, or systemd's LimitNOFILE).",
          open_file_limit()));
    }
  }
}

void PeerConnections::on_frames(Peer connection, Frames frames, Node& node,
                                const Deliver& deliver) try {
  Message message = std::move(frames).decode();
  if (!may_speak(connection, &message, node)) return;
  if (!message.channel_header()) return deliver(connection, std::move(message));
  ChannelPeer& channel_peer = channel_peer_for(connection, *message.channel_header());
  channel_peer.channel.arrive(std::move(message));
  while (auto next = channel_peer.channel.next())
    deliver(channel_peer.connections.front(), std::move(*next));
} catch (const Error& error) {
  if (may_speak(connection, nullptr, node)) node.on_bad_message(peer_for(connection), error);
} catch (const std::bad_alloc&) {
  node.on_bad_message(peer_for(connection), UnavailableError("the server ran out of memory."));
}

bool PeerConnections::may_speak(Peer connection, const Message* message, Node& node) {
  const auto found = outgoing_.find(connection);
  if (found == outgoing_.end()) return true;
  Outgoing& outgoing = found->second;
  if (outgoing.is_cut_off) return false;
  const bool asks = message == nullptr || is_question(*message);
  const uint64_t most_bytes = asks ? kMostUnreadBytes + outgoing.preview_bytes
                              : message->type() == wire::Body::Reduce ? kMostUnreadResultBytes
                                                                      : UINT64_MAX;
  outgoing.is_cut_off =
      outgoing.backlog->messages > kMostUnreadMessages || outgoing.backlog->bytes > most_bytes;
  if (message != nullptr && message->type() == wire::Body::Fetch) outgoing.preview_bytes = 0;
  if (outgoing.is_cut_off) {
    node.on_bad_message(peer_for(connection),
                        ProtocolError("a peer goes on asking, and does not read the answers."));
  }
  return !outgoing.is_cut_off;
}

PeerConnections::ChannelPeer* PeerConnections::channel_peer_of(Peer connection) {
  const auto channel = channels_.find(connection);
  return channel == channels_.end() ? nullptr : &channel_peers_.at(channel->second);
}

bool PeerConnections::shares_memory_with(Peer peer) {
  const ChannelPeer* channel_peer = channel_peer_of(peer);
  return channel_peer != nullptr && channel_peer->channel.shares();
}

Peer PeerConnections::peer_for(Peer connection) {
  const ChannelPeer* channel_peer = channel_peer_of(connection);
  return channel_peer == nullptr ? connection : channel_peer->connections.front();
}

PeerConnections::ChannelPeer& PeerConnections::channel_peer_for(
    Peer connection, const wire::ChannelHeaderT& channel_header) {
  if (ChannelPeer* known = channel_peer_of(connection)) return *known;
  auto entry = channel_peers_.find(channel_header.channel);
  if (entry == channel_peers_.end()) {
    accept_shm_links();  // A worker knocks before it sends.
    const auto shm_link = std::find_if(shm_links_.begin(), shm_links_.end(), [&](const auto& each) {
      return each->channel() == channel_header.channel;
    });
    Channel channel(channel_header.channel, shm_link == shm_links_.end() ? nullptr : *shm_link);
    entry = channel_peers_.emplace(channel_header.channel, ChannelPeer{std::move(channel)}).first;
  }
  ChannelPeer& channel_peer = entry->second;
  expect(channel_peer.connections.size() < limits::kConnections,
         "a channel has too many connections");
  channel_peer.connections.push_back(connection);
  channels_[connection] = channel_header.channel;
  return channel_peer;
}

void PeerConnections::send(Peer to, Message message) {
  ChannelPeer* channel_peer = channel_peer_of(to);
  if (channel_peer != nullptr)
    to = channel_peer->connections[channel_peer->channel.dispatch(
        message, channel_peer->connections.size())];
  transmit(to, message);
}

void PeerConnections::transmit(Peer connection, const Message& message) {
  const Route route = route_of(connection);
  Outgoing& outgoing = outgoing_[connection];
  if (const auto* data = message.as<msg::Data>(); data != nullptr && data->is_preview)
    outgoing.preview_bytes += message.payload().size() + kMostPreviewOverhead;
  if (!shardstep::send(router_, message, {route.data(), route.size()}, outgoing.backlog))
    gone_.push_back(connection);
}

void PeerConnections::accept_shm_links() {
  while (auto shm_link = shm_listener_ != nullptr ? shm_listener_->accept() : nullptr) {
    const auto is_unnamed = [](const auto& each) { return !each->channel(); };
    if (is_unnamed(shm_link) &&
        std::cmp_greater_equal(std::ranges::count_if(shm_links_, is_unnamed),
                               kMostUnnamedShmLinks)) {
      const auto oldest = std::ranges::find_if(shm_links_, is_unnamed);
      if (oldest != shm_links_.end()) shm_links_.erase(oldest);
    }
    if (shm_links_.size() < authenticator_.connection_limit())
      shm_links_.push_back(std::move(shm_link));
  }
}

void PeerConnections::sweep() {
  next_sweep_ = Clock::now() + kSweepInterval;
  std::erase_if(outgoing_, [](const auto& entry) { return entry.second.backlog.use_count() == 1; });
  std::erase_if(shm_links_, [](const auto& shm_link) { return shm_link->is_closed(); });
  for (const auto& [id, channel_peer] : channel_peers_) {
    for (const Peer connection : channel_peer.connections) {
      // One that has something queued is still there, and more would only add to that.
      if (!outgoing_.contains(connection)) transmit(connection, channel_peer.channel.probe());
    }
  }
}

void PeerConnections::describe(ServerStatus& status) const {
  status.connections = connections_.size();
  status.connection_limit = authenticator_.connection_limit();
  status.denied_connections = authenticator_.denied();
}

}  // namespace shardstep
