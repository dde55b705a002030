#include "tests/sim/server.h"

#include <fmt/format.h>

namespace shardstep::sim {

using namespace std::chrono_literals;

constexpr const char* kDataDir = "/dev/null/simulated";

void Surroundings::trace(const std::string& who, const std::string& what) const {
  if (plan.verbose)
    fmt::print(stderr, "{:.6f} {}: {}\n", seconds(timeline.now() - Time() - 1h), who, what);
}

Server& Surroundings::server_at(const std::string& address, const Machine& caller) const {
  const size_t place = parse_address(address).port - 1U;
  const bool is_replaced = plan.bug == Bug::kNoMajority &&
                           caller.is_apart_from(servers[place].machine(), timeline.now());
  return servers[is_replaced ? plan.servers + place : place];
}

Server::Server(const Surroundings& around, uint32_t index)
    : around_(around),
      index_(index),
      disk_(around.plan.bug == Bug::kReplyBeforeSync),
      read_chance_(mix_bits(around.plan.seed) + index),
      read_faults_left_(around.plan.read_faults) {
  start();
}

// By chance and not by the clock, since a server reads only while it restores or prunes.
bool Server::read_fails() {
  if (reads_left_to_fail_ == 0 && read_faults_left_ > 0 && read_chance_() % 40 == 0) {
    --read_faults_left_;
    reads_left_to_fail_ = read_chance_() % 2 == 0 ? 1 : 1 + read_chance_() % 4;
  }
  if (reads_left_to_fail_ == 0) return false;
  --reads_left_to_fail_;
  ++failed_reads_;
  around_.trace("fault", fmt::format("a read fails (server {})", index_));
  return true;
}

void Server::start() {
  // One that cannot read its records does not start, and is started again.
  disk_.fail_reads([] { return false; }, false);
  JobRecords records = read_records(kDataDir, disk_.env());
  disk_.fail_reads([this] { return read_fails(); }, around_.plan.bug == Bug::kReadErrorIsDamage);
  process_ = std::make_shared<Process>(
      Node::Options{.server_id = id_, .first_epoch = around_.timeline.bits() | 1U},
      ServerContext{.data_dir = kDataDir,
                    .env = disk_.env(),
                    .wall_clock = [] { return 0; },
                    .records = std::move(records)});
}

void Server::stop(Duration downtime) {
  for (const auto& [peer, socket] : process_->sockets) around_.wires.close(*socket);
  process_.reset();
  around_.timeline.after(downtime, [this] { start(); });
}

void Server::crash(Duration downtime) {
  if (!process_) return;
  for (auto& [lane, io_tasks] : process_->lanes) {
    disk_.cut_power_after(around_.timeline.below(8));
    if (!io_tasks.empty()) io_tasks.front().run();
  }
  for (const auto& [peer, socket] : process_->sockets) {
    if (around_.plan.replicas > 1) around_.wires.reset(*socket);
  }
  stop(downtime);
  disk_.crash([&] { return around_.timeline.one_in(2); });
}

void Server::lose_disk(Duration downtime) {
  crash(downtime);
  disk_.wipe();
  id_ += limits::kServers;
}

void Server::terminate(Duration downtime) {
  schedule(around_.timeline.now(), [this, downtime](Process& process) {
    process.restart_after = downtime;
    process.node.shut_down(around_.timeline.now());
    schedule(around_.timeline.now() + 24s, [this, downtime](Process&) { stop(downtime); });
  });
}

void Server::fill_disk(Duration duration) {
  disk_.set_full(true);
  around_.timeline.after(duration, [this] { disk_.set_full(false); });
}

bool Server::accept(const std::shared_ptr<Socket>& caller) {
  if (process_) around_.wires.join(caller, make_socket(next_peer_++));
  return process_ != nullptr;
}

std::shared_ptr<Socket> Server::make_socket(Peer peer) {
  const auto receive = [this, peer](std::optional<Message> message) {
    if (message) {
      if (const auto* open = message->as<msg::Open>()) process_->shards[peer] = open->shard;
      if (const auto* apply = message->as<msg::Apply>()) {
        process_->pushes[peer] = static_cast<size_t>(apply->commit->groups[0].eps);
      }
      if (message->as<msg::Fetch>() != nullptr || message->as<msg::Lookup>() != nullptr)
        process_->pushes.erase(peer);
      process_->node.on_message(peer, std::move(*message), around_.timeline.now());
    } else {
      process_->sockets.erase(peer);
      process_->node.on_disconnect(peer);
    }
    apply_effects();
  };
  return process_->sockets[peer] = std::make_shared<Socket>(Socket{machine_, receive});
}

void Server::schedule(Time when, std::function<void(Process&)> work) {
  around_.timeline.at(when, [this, alive = std::weak_ptr(process_), work = std::move(work)] {
    const auto process = alive.lock();
    if (!process || process != process_) return;
    if (machine_->paused_until > around_.timeline.now())
      return schedule(machine_->paused_until, work);
    work(*process);
    if (process_) apply_effects();
  });
}

void Server::run_io_task(Process& process, const std::string& lane) {
  std::deque<IoTask>& io_tasks = process.lanes[lane];
  IoTask io_task = std::move(io_tasks.front());
  io_tasks.pop_front();
  io_task.run();
  if (around_.plan.replicas == 1) around_.judge.check_disk(disk_, index_);
  process.node.on_io_task_done(io_task, around_.timeline.now());
}

void Server::apply_effects() {
  Process& process = *process_;
  Timeline& timeline = around_.timeline;
  around_.judge.check_shards(process.node);
  Effects effects = process.node.take_effects();
  for (const Effects::Note& note : effects.notes) {
    around_.trace(fmt::format("server {}", index_), note.text);
    if (!around_.judge.on_server_note(index_, note)) continue;
    if (around_.plan.replicas > 1 && note.text.find("is durable, after") != std::string::npos)
      around_.judge.check_copies(files_of(around_.servers, nullptr));
  }
  for (const Effects::Dial& dial : effects.dials) {
    if (around_.server_at(dial.address.str(), *machine_).accept(make_socket(dial.peer))) continue;
    schedule(timeline.now(), [peer = dial.peer](Process& own) { own.node.on_disconnect(peer); });
  }
  for (Effects::Send& send : effects.sends) {
    watch(send.peer, send.message);
    const auto socket = process.sockets.find(send.peer);
    if (socket != process.sockets.end()) around_.wires.send(*socket->second, send.message);
  }
  for (const Peer peer : effects.hangups) {
    if (const auto socket = process.sockets.extract(peer)) around_.wires.close(*socket.mapped());
  }
  for (ChunkTask& task : effects.tasks) {
    schedule(timeline.now() + timeline.up_to(300us),
             [&timeline, task = std::move(task)](Process& own) mutable {
               task.run();
               own.node.on_task_done(std::move(task), timeline.now());
             });
  }
  for (IoTask& io_task : effects.io_tasks) {
    const std::string lane = io_task.lane;
    process.lanes[lane].push_back(std::move(io_task));
    schedule(timeline.now() + timeline.up_to(lane.starts_with("rows") ? 1ms : 8ms),
             [this, lane](Process& own) { run_io_task(own, lane); });
  }

  if (process.restart_after && process.node.idle()) return stop(*process.restart_after);
  const auto tick = process.node.next_tick();
  if (!tick || (process.tick && *process.tick <= *tick)) return;
  process.tick = tick;
  schedule(*tick, [this, tick](Process& own) {
    if (own.tick != tick) return;
    own.tick.reset();
    own.node.on_tick(around_.timeline.now());
  });
}

void Server::watch(Peer peer, Message& message) {
  around_.judge.on_server_message(message);
  if (message.as<msg::Done>() == nullptr) return;
  if (const auto push = process_->pushes.extract(peer)) {
    around_.judge.check_applied(process_->node, message.epoch(), process_->shards[peer],
                                push.mapped());
  }
}

std::multiset<std::string> files_of(const std::deque<Server>& servers, const Server* but) {
  std::multiset<std::string> files;
  for (const Server& server : servers) {
    if (&server != but) files.merge(server.disk().files());
  }
  return files;
}

}  // namespace shardstep::sim
