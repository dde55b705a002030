#include "server/runtime/switchboard.h"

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
constexpr uint64_t kMostUnreadMessages = uint64_t{1} << 19U;
/// A worker names its channel as soon as it has connected, or else falls back to TCP.
constexpr size_t kMostUnnamedHatches = 8;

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

/// Whether a peer sends this only once it has read all that it asked for before.
bool is_question(const Message& message) {
  using wire::Body;
  // A deferred lookup follows a step's pushes, while their weights are already on the way back.
  if (const auto* lookup = message.as<msg::Lookup>()) return !lookup->deferred;
  constexpr std::array kQuestions = {
      Body::Hello,    Body::Attach,   Body::Open,      Body::Fetch,      Body::Flush,
      Body::Apply,    Body::Request,  Body::Accept,    Body::Checkpoint, Body::NextTurn,
      Body::Register, Body::ListJobs, Body::DeleteJob, Body::AskStatus,  Body::Seek};
  return std::find(kQuestions.begin(), kQuestions.end(), message.type()) != kQuestions.end();
}

}  // namespace

Switchboard::Switchboard(zmq::context_t& context, Address& address, const Access& access,
                         size_t connection_limit, const Door* door)
    : gate_(context, access, connection_limit),
      router_(make_router(context, access)),
      monitor_(context, router_,
               ZMQ_EVENT_ACCEPTED | ZMQ_EVENT_ACCEPT_FAILED | ZMQ_EVENT_DISCONNECTED),
      door_(door) {
  router_.set(zmq::sockopt::linger, kRouterLingerMs);
  listen(router_, address);
}

void Switchboard::add_poll_items(std::vector<zmq::pollitem_t>& items) {
  items.insert(items.end(), {{router_.handle(), 0, ZMQ_POLLIN},
                             monitor_.poll_item(),
                             gate_.poll_item(),
                             {nullptr, door_ != nullptr ? door_->fd() : -1, ZMQ_POLLIN}});
}

std::optional<Time> Switchboard::next_tick() const {
  if (!gone_.empty()) return Time();
  return hatches_.empty() && outgoing_.empty() && trunks_.empty() ? std::nullopt
                                                                  : std::optional(next_sweep_);
}

void Switchboard::serve(std::span<const zmq::pollitem_t> items, Node& node,
                        const Deliver& deliver) {
  enum Item { kRouter, kMonitor, kGate, kDoor };
  for (int i = 0; i < kRouterBatch; ++i) {
    auto frames = receive(router_, true);
    if (!frames) {
      for (const Peer connection : std::exchange(gone_, {})) {
        node.on_disconnect(peer_for(connection));
        const Trunk* trunk = trunk_of(connection);
        if (trunk == nullptr) continue;
        const uint64_t id = channels_.at(connection);
        for (const Peer each : trunk->connections) channels_.erase(each);
        trunks_.erase(id);
      }
      break;
    }
    // Shardstep never names its own sockets.
    if (const auto connection = peer_of(frames->route))
      on_frames(*connection, std::move(*frames), node, deliver);
  }
  if (items[kMonitor].revents != 0 || items[kGate].revents != 0) read_connection_events(node);
  if (items[kGate].revents != 0) {
    const bool may_be_full = connections_.size() > gate_.connection_limit();
    gate_.answer(may_be_full ? connections_.count_clients() : connections_.size());
  }
  if (items[kDoor].revents != 0) accept_hatches();
  if (Clock::now() >= next_sweep_) sweep();
}

void Switchboard::read_connection_events(Node& node) {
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

void Switchboard::on_frames(Peer connection, Frames frames, Node& node,
                            const Deliver& deliver) try {
  Message message = std::move(frames).decode();
  if (!may_speak(connection, &message, node)) return;
  if (!message.carriage()) return deliver(connection, std::move(message));
  Trunk& trunk = trunk_for(connection, *message.carriage());
  trunk.channel.arrive(std::move(message));
  while (auto next = trunk.channel.next()) deliver(trunk.connections.front(), std::move(*next));
} catch (const Error& error) {
  if (may_speak(connection, nullptr, node)) node.on_bad_message(peer_for(connection), error);
} catch (const std::bad_alloc&) {
  node.on_bad_message(peer_for(connection), UnavailableError("the server ran out of memory."));
}

bool Switchboard::may_speak(Peer connection, const Message* message, Node& node) {
  const auto found = outgoing_.find(connection);
  if (found == outgoing_.end()) return true;
  Outgoing& outgoing = found->second;
  if (outgoing.is_cut_off) return false;
  const bool asks = message == nullptr || is_question(*message);
  outgoing.is_cut_off = outgoing.backlog->messages > kMostUnreadMessages ||
                        (asks && outgoing.backlog->bytes > kMostUnreadBytes);
  if (outgoing.is_cut_off) {
    node.on_bad_message(peer_for(connection),
                        ProtocolError("a peer goes on asking, and does not read the answers."));
  }
  return !outgoing.is_cut_off;
}

Switchboard::Trunk* Switchboard::trunk_of(Peer connection) {
  const auto channel = channels_.find(connection);
  return channel == channels_.end() ? nullptr : &trunks_.at(channel->second);
}

bool Switchboard::shares_memory_with(Peer peer) {
  const Trunk* trunk = trunk_of(peer);
  return trunk != nullptr && trunk->channel.shares();
}

Peer Switchboard::peer_for(Peer connection) {
  const Trunk* trunk = trunk_of(connection);
  return trunk == nullptr ? connection : trunk->connections.front();
}

Switchboard::Trunk& Switchboard::trunk_for(Peer connection, const wire::CarriageT& carriage) {
  if (Trunk* known = trunk_of(connection)) return *known;
  auto entry = trunks_.find(carriage.channel);
  if (entry == trunks_.end()) {
    accept_hatches();  // A worker knocks before it sends.
    const auto hatch = std::find_if(hatches_.begin(), hatches_.end(), [&](const auto& each) {
      return each->channel() == carriage.channel;
    });
    Channel channel(carriage.channel, hatch == hatches_.end() ? nullptr : *hatch);
    entry = trunks_.emplace(carriage.channel, Trunk{std::move(channel)}).first;
  }
  Trunk& trunk = entry->second;
  expect(trunk.connections.size() < limits::kConnections, "a channel has too many connections");
  trunk.connections.push_back(connection);
  channels_[connection] = carriage.channel;
  return trunk;
}

void Switchboard::send(Peer to, Message message) {
  Trunk* trunk = trunk_of(to);
  if (trunk != nullptr)
    to = trunk->connections[trunk->channel.dispatch(message, trunk->connections.size())];
  transmit(to, message);
}

void Switchboard::transmit(Peer connection, const Message& message) {
  const Route route = route_of(connection);
  if (!shardstep::send(router_, message, {route.data(), route.size()},
                       outgoing_[connection].backlog)) {
    gone_.push_back(connection);
  }
}

void Switchboard::accept_hatches() {
  while (auto hatch = door_ != nullptr ? door_->accept() : nullptr) {
    const auto is_unnamed = [](const auto& each) { return !each->channel(); };
    if (is_unnamed(hatch) &&
        std::cmp_greater_equal(std::ranges::count_if(hatches_, is_unnamed), kMostUnnamedHatches)) {
      const auto oldest = std::ranges::find_if(hatches_, is_unnamed);
      if (oldest != hatches_.end()) hatches_.erase(oldest);
    }
    if (hatches_.size() < gate_.connection_limit()) hatches_.push_back(std::move(hatch));
  }
}

void Switchboard::sweep() {
  next_sweep_ = Clock::now() + kSweepInterval;
  std::erase_if(outgoing_, [](const auto& entry) { return entry.second.backlog.use_count() == 1; });
  std::erase_if(hatches_, [](const auto& hatch) { return hatch->is_closed(); });
  for (const auto& [id, trunk] : trunks_) {
    for (const Peer connection : trunk.connections) {
      // One that has something queued is still there, and more would only add to that.
      if (!outgoing_.contains(connection)) transmit(connection, trunk.channel.probe());
    }
  }
}

void Switchboard::describe(ServerStatus& status) const {
  status.connections = connections_.size();
  status.connection_limit = gate_.connection_limit();
  status.denied_connections = gate_.denied();
}

}  // namespace shardstep
