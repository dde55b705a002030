#include "server/daemon.h"

#include <malloc.h>

#include <array>
#include <cstring>

#include <spdlog/spdlog.h>

namespace shardstep {
namespace {

/// A task this small takes less time than waking a thread for it.
constexpr uint32_t kInlineBytes = 64U << 10U;
/// Messages read from one socket before the others have a turn.
constexpr int kBatch = 256;
/// How long a last message to a coordinator may take to leave.
constexpr int kLingerMs = 1000;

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

}  // namespace

Daemon::Daemon(Address address, unsigned threads, const Node::Options& options)
    : address_(std::move(address)),
      node_(options),
      router_(listen(context_, address_)),
      pool_(threads) {}

void Daemon::run(int stop_fd) {
  enum Item { kStop, kPool };
  std::vector<zmq::pollitem_t> items;
  for (;;) {
    items = {{nullptr, stop_fd, ZMQ_POLLIN},
             {nullptr, pool_.fd(), ZMQ_POLLIN},
             {router_.handle(), 0, ZMQ_POLLIN}};
    for (auto& [peer, socket] : dialled_) items.push_back({socket.handle(), 0, ZMQ_POLLIN});
    poll(items, gone_.empty() ? node_.next_tick() : Clock::now());
    if (items[kStop].revents != 0) return;

    const size_t shards_before = node_.shard_count();
    if (items[kPool].revents != 0) {
      for (ChunkTask& task : pool_.take_done()) node_.on_task_done(std::move(task));
    }
    for (auto& [peer, socket] : dialled_) read_from(socket, peer);
    if (read_from(router_, std::nullopt)) {
      for (const Peer peer : std::exchange(gone_, {})) node_.on_disconnect(peer);
    }
    node_.on_tick(Clock::now());
    apply_effects();
    if (node_.shard_count() < shards_before) malloc_trim(0);
  }
}

bool Daemon::read_from(zmq::socket_t& socket, std::optional<Peer> dialled) {
  for (int i = 0; i < kBatch; ++i) {
    auto frames = receive(socket, !dialled);
    if (!frames) return true;
    const auto peer = dialled ? dialled : peer_of(frames->route);
    if (!peer) continue;  // Shardstep never names its own sockets.
    try {
      node_.on_message(*peer, std::move(*frames).decode(), Clock::now());
    } catch (const ProtocolError& error) {
      node_.on_bad_message(*peer, error);
    }
  }
  return false;
}

void Daemon::apply_effects() {
  for (Effects effects = node_.take_effects(); !effects.empty(); effects = node_.take_effects()) {
    for (const auto& note : effects.notes) {
      spdlog::log(note.is_warning ? spdlog::level::warn : spdlog::level::info, "{}", note.text);
    }
    for (const auto& request : effects.dials) connect(request);
    for (const auto& request : effects.sends) transmit(request);
    for (const Peer peer : effects.hangups) dialled_.erase(peer);
    for (ChunkTask& task : effects.tasks) {
      if (task.layout().bytes * std::max<size_t>(task.inputs.size(), 2) >
          size_t{2} * kInlineBytes) {
        pool_.submit(std::move(task));
      } else {
        task.run();
        node_.on_task_done(std::move(task));
      }
    }
  }
}

void Daemon::connect(const Effects::Dial& request) {
  try {
    zmq::socket_t socket = dial(context_, request.address);
    socket.set(zmq::sockopt::linger, kLingerMs);
    dialled_.emplace(request.peer, std::move(socket));
  } catch (const std::exception& error) {
    spdlog::warn("cannot dial the coordinator at {}: {}", request.address.str(), error.what());
    gone_.push_back(request.peer);
  }
}

void Daemon::transmit(const Effects::Send& request) {
  if (request.peer < kFirstDialledPeer) {
    const Route route = route_of(request.peer);
    if (!send(router_, request.message, {route.data(), route.size()}))
      gone_.push_back(request.peer);
  } else if (const auto socket = dialled_.find(request.peer); socket != dialled_.end()) {
    if (!send(socket->second, request.message)) gone_.push_back(request.peer);
  }
}

}  // namespace shardstep
