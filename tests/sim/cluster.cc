#include "tests/sim/cluster.h"

namespace shardstep::sim {

Cluster::Cluster(const JobSpec& spec, uint64_t seed)
    : placement_(std::make_shared<Placement>(spec)), random_(seed), events_(spec.world_size) {
  const auto servers = static_cast<uint32_t>(spec.addresses.size());
  for (const uint64_t id : spec.server_ids) {
    nodes_.emplace_back(Node::Options{.server_id = id, .memory_limit = uint64_t{1} << 30U},
                        ServerContext{.data_dir = "/" + std::to_string(id),
                                      .env = disk_.get(),
                                      .wall_clock = [] { return 0; }});
  }
  for (uint32_t rank = 0; rank < spec.world_size; ++rank) {
    msg::Attach request;
    request.spec = std::make_unique<JobSpec>(spec);
    request.rank = rank;
    Client& client = clients_.emplace_back(std::move(request), placement_, now_);
    for (uint32_t link = 0; link <= servers; ++link) {
      connect({true, rank, link}, link % servers);
      client.on_connected(link);
    }
  }
}

void Cluster::connect(End dialler, uint32_t server) {
  const End accepter{false, server, next_peer_++};
  other_end_[dialler] = accepter;
  other_end_[accepter] = dialler;
}

void Cluster::settle() {
  for (collect_effects(); !in_flight_.empty() || !tasks_.empty() || !io_tasks_.empty();
       collect_effects()) {
    if (!io_tasks_.empty() && (random_() % 4 == 0 || (in_flight_.empty() && tasks_.empty()))) {
      auto [server, io_task] = std::move(io_tasks_.front());
      io_tasks_.pop_front();
      io_task.run();
      nodes_[server].on_io_task_done(io_task, now_);
      continue;
    }
    const size_t choice = random_() % (in_flight_.size() + tasks_.size());
    if (choice < tasks_.size()) {
      std::swap(tasks_[choice], tasks_.back());
      auto [server, task] = std::move(tasks_.back());
      tasks_.pop_back();
      task.run();
      nodes_[server].on_task_done(std::move(task), now_);
      continue;
    }
    const auto queue = std::next(in_flight_.begin(), static_cast<int64_t>(choice - tasks_.size()));
    deliver(queue->first, queue->second.front());
    queue->second.pop_front();
    if (queue->second.empty()) in_flight_.erase(queue);
  }
}

void Cluster::wait(Duration duration) {
  for (const Time end = now_ + duration; now_ < end; now_ += std::chrono::milliseconds(500)) {
    for (Node& node : nodes_) node.on_tick(now_);
    for (Client& client : clients_) client.on_tick(now_);
    settle();
  }
}

void Cluster::collect_effects() {
  for (uint32_t server = 0; server < nodes_.size(); ++server) {
    Effects effects = nodes_[server].take_effects();
    for (IoTask& io_task : effects.io_tasks) io_tasks_.emplace_back(server, std::move(io_task));
    for (const auto& dial : effects.dials) connect({false, server, dial.peer}, 0);
    for (const auto& send : effects.sends) transmit({false, server, send.peer}, send.message);
    for (ChunkTask& task : effects.tasks) tasks_.emplace_back(server, std::move(task));
  }
  for (uint32_t rank = 0; rank < clients_.size(); ++rank) {
    Client::Effects effects = clients_[rank].take_effects();
    for (const auto& [link, message] : effects.sends) transmit({true, rank, link}, message);
    for (ClientEvent& event : effects.events) events_[rank].push_back(std::move(event));
    notes_.insert(notes_.end(), effects.notes.begin(), effects.notes.end());
  }
}

void Cluster::transmit(End from, const Message& message) {
  const Bytes header = message.encode_header();
  const Packet packet{Bytes::copy_of(header.data(), header.size()),
                      Bytes::copy_of(message.payload().data(), message.payload().size())};
  for (const Packet& sent : meddler_ ? meddler_(packet) : std::vector{packet}) {
    in_flight_[other_end_.at(from)].push_back(sent);
  }
}

void Cluster::deliver(End to, const Packet& packet) {
  std::optional<Message> message;
  try {
    message = Message::decode(packet.header, packet.payload);
  } catch (const ProtocolError& error) {
    return to.is_client ? clients_[to.process].on_bad_message(to.link, error, now_)
                        : nodes_[to.process].on_bad_message(to.link, error);
  }
  to.is_client ? clients_[to.process].on_message(to.link, std::move(*message), now_)
               : nodes_[to.process].on_message(to.link, std::move(*message), now_);
}

}  // namespace shardstep::sim
