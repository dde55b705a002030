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
/// How long a last message may take to leave.
constexpr int kLingerMs = 1000;
/// Schedulers commonly kill a process 30 s after they have asked it to stop.
constexpr std::chrono::seconds kTimeToSave(24);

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

Daemon::Daemon(Address address, unsigned threads, const Node::Options& options, Host host)
    : address_(std::move(address)),
      node_(options, std::move(host)),
      router_(listen(context_, address_)),
      closings_(context_, router_, ZMQ_EVENT_DISCONNECTED),
      tasks_(threads) {
  router_.set(zmq::sockopt::linger, kLingerMs);
}

bool Daemon::run(const SignalQueue& signals) {
  while (!exit_by_ || !node_.idle()) {
    if (exit_by_ && Clock::now() >= *exit_by_) return false;
    wait(signals.fd());
    const size_t shards_before = node_.shard_count();
    if (items_[kTasks].revents != 0) {
      for (ChunkTask& task : tasks_.take_done()) node_.on_task_done(std::move(task));
    }
    if (items_[kErrands].revents != 0) {
      for (const Errand& errand : errands_.take_done()) node_.on_errand_done(errand, Clock::now());
    }
    read_sockets();
    if (items_[kSignals].revents != 0) {
      while (const auto signal = signals.take()) on_signal(*signal);
    }
    node_.on_tick(Clock::now());
    apply_effects();
    if (node_.shard_count() < shards_before) malloc_trim(0);
  }
  return true;
}

void Daemon::wait(int signal_fd) {
  items_ = {{nullptr, signal_fd, ZMQ_POLLIN},
            {nullptr, tasks_.fd(), ZMQ_POLLIN},
            {nullptr, errands_.fd(), ZMQ_POLLIN},
            {router_.handle(), 0, ZMQ_POLLIN},
            closings_.poll_item()};
  for (auto& [peer, link] : dialled_) {
    items_.push_back(link.message_item());
    items_.push_back(link.news_item());
  }
  poll(items_, gone_.empty() ? node_.next_tick() : Clock::now());
}

void Daemon::on_signal(int signal) {
  if (signal == SIGUSR1) {
    spdlog::info("saving every job, on SIGUSR1");
    node_.request_checkpoints(Clock::now());
  } else if (!exit_by_) {
    if (!node_.idle()) spdlog::info("saving every job before stopping");
    exit_by_ = Clock::now() + kTimeToSave;
    node_.shut_down(Clock::now());
  }
}

void Daemon::read_sockets() {
  size_t item = kFirstLink;
  for (auto& [peer, link] : dialled_) {
    const bool has_messages = items_[item++].revents != 0;
    const bool has_news = items_[item++].revents != 0;
    if (!(has_messages || has_news) || !read_from(link.socket(), peer) || !has_news) continue;
    while (const auto news = link.next_news()) {
      if (news == Link::News::kBroken) gone_.push_back(peer);
    }
  }
  if (read_from(router_, std::nullopt)) {
    for (const Peer peer : std::exchange(gone_, {})) node_.on_disconnect(peer);
  }
  while (items_[kClosings].revents != 0 && closings_.next()) node_.suspect_disconnect();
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
    for (Errand& errand : effects.errands) errands_.submit(std::move(errand));
    for (ChunkTask& task : effects.tasks) {
      if (task.layout().bytes * std::max<size_t>(task.inputs.size(), 2) >
          size_t{2} * kInlineBytes) {
        tasks_.submit(std::move(task));
      } else {
        task.run();
        node_.on_task_done(std::move(task));
      }
    }
  }
}

void Daemon::connect(const Effects::Dial& request) {
  try {
    Link& link = dialled_.try_emplace(request.peer, context_, request.address).first->second;
    link.socket().set(zmq::sockopt::linger, kLingerMs);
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
  } else if (const auto link = dialled_.find(request.peer); link != dialled_.end()) {
    if (!send(link->second.socket(), request.message)) gone_.push_back(request.peer);
  }
}

}  // namespace shardstep
