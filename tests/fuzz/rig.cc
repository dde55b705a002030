#include "tests/fuzz/rig.h"

#include <fmt/format.h>

#include "tests/fuzz/target.h"

namespace shardstep::fuzz {
namespace {

constexpr uint64_t kMemory = uint64_t{8} << 20U;
constexpr float kHonestWeight = 3;
constexpr float kHonestGradient = 5;

}  // namespace

// Copies are exactly as long as their contents, so that ASan sees a read past the end.
Packet::Packet(End on, const Message& message)
    : end(on),
      header(message.encode_header()),
      payload(Bytes::copy_of(message.payload().data(), message.payload().size())) {
  header = Bytes::copy_of(header.data(), header.size());
}

Rig::Rig() {
  for (uint32_t server = 0; server < kServers; ++server) start(server);
}

// Epochs start from the same number every time, so that a conversation can be played again.
void Rig::start(uint32_t server) {
  processes_[server].node.emplace(
      Node::Options{.server_id = server + 1,
                    .first_epoch = 1 + 1000 * server,
                    .memory_limit = kMemory,
                    .table_memory = kMemory / 8},
      ServerContext{
          .data_dir = kDataDir, .env = disks_[server].env(), .wall_clock = [] { return 0; }});
  start_honest_job(server);
}

// ---- Events ----

void Rig::deliver(const Packet& packet) {
  Process& process = processes_[packet.end.server];
  const auto renamed = process.renamed.find(packet.end.peer);
  const Peer peer = renamed == process.renamed.end() ? packet.end.peer : renamed->second;
  if (peer >= kFirstDialledPeer && !links_.contains({packet.end.server, peer})) return;
  process.peers.insert(peer);
  std::optional<Message> message;
  try {
    message = packet.decode();
  } catch (const ProtocolError& error) {
    process.node->on_bad_message(peer, error);
  }
  if (message) {
    if (const auto* attach = message->as<msg::Attach>(); attach != nullptr && attach->spec) {
      job_names_.insert(attach->spec->name);
    }
    process.node->on_message(peer, std::move(*message), now_);
  }
  collect(packet.end.server);
}

void Rig::hang_up(End end) {
  Process& process = processes_[end.server];
  unlink(end);
  if (end.peer < kFirstDialledPeer) {
    Peer& current = process.renamed.try_emplace(end.peer, end.peer).first->second;
    end.peer = std::exchange(current, next_peer_++);
  }
  process.node->on_disconnect(end.peer);
  collect(end.server);
}

void Rig::unlink(End end) {
  const auto link = links_.extract(end);
  if (!link) return;
  const End other = link.mapped();
  processes_[other.server].queues[kLinks].emplace_back([this, other] {
    if (links_.erase(other) > 0) hang_up(other);
  });
}

void Rig::wait(Duration duration) {
  now_ += duration;
  for (uint32_t server = 0; server < kServers; ++server) {
    processes_[server].node->on_tick(now_);
    collect(server);
  }
}

void Rig::restart(uint32_t server) {
  finish_honest_job(server);
  for (const auto& [end, other] : std::map(links_)) {
    if (end.server == server) unlink(end);
  }
  std::erase_if(links_, [&](const auto& link) { return link.first.server == server; });
  for (auto& queue : processes_[server].queues) queue.clear();
  processes_[server].node.reset();
  disks_[server].crash([] { return false; });
  start(server);
}

void Rig::shut_down(uint32_t server) {
  finish_honest_job(server);
  processes_[server].node->shut_down(now_);
  collect(server);
}

void Rig::save_all(uint32_t server) {
  processes_[server].node->request_checkpoints(now_);
  collect(server);
}

// ---- Effects ----

void Rig::collect(uint32_t server) {
  Process& process = processes_[server];
  Effects effects = process.node->take_effects();
  for (const Effects::Note& note : effects.notes) {
    if (note.is_warning) warnings_ += note.text + "\n";
  }
  for (const Effects::Dial& dial : effects.dials) {
    if (dial.address.host != "server" || dial.address.port > kServers) continue;
    const End accepted{dial.address.port - 1U, next_peer_++};
    links_[accepted] = {server, dial.peer};
    links_[{server, dial.peer}] = accepted;
  }
  for (Effects::Send& send : effects.sends) answer({server, send.peer}, send.message);
  for (const Peer peer : effects.hangups) unlink({server, peer});
  for (ChunkTask& task : effects.tasks) {
    process.queues[kTasks].emplace_back([this, server, task = std::move(task)]() mutable {
      task.run();
      processes_[server].node->on_task_done(std::move(task), now_);
      collect(server);
    });
  }
  for (IoTask& io_task : effects.io_tasks) {
    process.queues[kIoTasks].emplace_back([this, server, io_task = std::move(io_task)]() mutable {
      io_task.run();
      if (io_task.failure && io_task.failure->code() == ExitCode::kInternal) {
        require(false, fmt::format("an I/O task threw: {}", io_task.failure->what()));
      }
      processes_[server].node->on_io_task_done(io_task, now_);
      collect(server);
    });
  }
}

void Rig::answer(End end, Message& message) {
  Process& process = processes_[end.server];
  if (const auto link = links_.find(end); link != links_.end()) {
    processes_[link->second.server].queues[kLinks].emplace_back(
        [this, packet = Packet(link->second, message)] { relay(packet); });
  } else if (end.peer != kHonestPeer) {
    on_answer(end, message);
  } else if (message.as<msg::Admitted>() != nullptr) {
    process.honest_epoch = message.epoch();
  } else if (message.as<msg::Data>() != nullptr) {
    process.honest_answers.push_back(*message.payload().at<float>());
  }
}

void Rig::settle() {
  constexpr int kEndless = 100'000;
  int done = 0;
  for (int before = -1; before < done;) {
    before = done;
    for (uint32_t server = 0; server < kServers; ++server) {
      for (size_t queue = 0; queue < kQueues; ++queue) {
        auto& waiting = processes_[server].queues[queue];
        if (waiting.empty() || held_[server][queue] > 0) continue;
        const auto work = std::move(waiting.front());
        waiting.pop_front();
        work();
        if (++done > kEndless) require(false, "the servers never come to rest");
      }
    }
  }
  for (auto& queues : held_) {
    for (uint32_t& turns : queues) turns -= turns > 0 ? 1 : 0;
  }
}

void Rig::finish() {
  relay = [this](const Packet& packet) { deliver(packet); };
  held_ = {};
  settle();
  const std::string so_far = warnings_;
  for (uint32_t server = 0; server < kServers; ++server) {
    finish_honest_job(server);
    disks_[server].set_full(false);
    for (const Peer peer : std::set(processes_[server].peers)) {
      unlink({server, peer});
      processes_[server].node->on_disconnect(peer);
      collect(server);
    }
  }
  // Longer than any timeout. The first tick only starts the clock for a peer that never spoke.
  for (int ticks = 0; ticks < 3; ++ticks) {
    settle();
    wait(std::chrono::days(60));
  }
  settle();
  // A job whose last step cannot be saved stays until it is deleted.
  for (uint32_t server = 0; server < kServers; ++server) {
    if (processes_[server].node->idle()) continue;
    for (const std::string& name : job_names_) {
      deliver({{server, next_peer_++}, Message({}, msg::DeleteJob{.name = name})});
    }
    settle();
    require(processes_[server].node->idle(), "a job outlives its peers, after:\n" + warnings_);
  }
  warnings_ = so_far;
}

// ---- The honest jobs ----

void Rig::start_honest_job(uint32_t server) {
  const JobSpec spec{.name = "honest",
                     .tensors = {{.name = "weight", .shape = {1}}},
                     .world_size = 1,
                     .chunk_bytes = limits::kMinChunkBytes,
                     .timeout_ms = UINT32_MAX,
                     .server_ids = {server + 1},
                     .addresses = {fmt::format("server:{}", server + 1)}};
  processes_[server].honest_answers.clear();
  msg::Attach attach;
  attach.spec = std::make_unique<JobSpec>(spec);
  honest_send(server, {{}, std::move(attach)});
  msg::Open open;
  open.spec = std::make_unique<JobSpec>(spec);
  honest_send(server, {processes_[server].honest_epoch, std::move(open)});
  honest_round(server, 0, Operation::SetWeights, kHonestWeight);
}

// An average is a whole round that, unlike a step, costs no checkpoint.
void Rig::finish_honest_job(uint32_t server) {
  Process& process = processes_[server];
  if (process.honest_epoch == Epoch::kNone) return;
  honest_round(server, 1, Operation::Average, kHonestGradient);
  honest_send(server, {process.honest_epoch, msg::Fetch{.round = 2}});
  require(process.honest_answers == std::vector{kHonestGradient, kHonestWeight},
          "an honest job was harmed, after:\n" + warnings_);
  process.honest_epoch = Epoch::kNone;
  const std::string so_far = warnings_;
  process.node->on_disconnect(kHonestPeer);
  collect(server);
  warnings_ = so_far;
}

void Rig::honest_round(uint32_t server, uint64_t round, Operation operation, float value) {
  const Epoch epoch = processes_[server].honest_epoch;
  honest_send(server, {epoch, msg::Push{.round = round, .attempt = 1, .revision = 1},
                       Bytes::copy_of(&value, sizeof value)});
  msg::Commit commit;
  commit.round = round;
  commit.attempt = 1;
  commit.operation = operation;
  commit.revisions = {1};
  commit.present = {1};
  commit.report = std::make_unique<msg::Report>(msg::Report{.round = round, .group_of = {-1}});
  honest_send(server, {epoch, std::move(commit)});
}

// It runs the work that the message makes, and leaves that of others in the queues.
void Rig::honest_send(uint32_t server, Message message) {
  Process& process = processes_[server];
  const auto others = std::exchange(process.queues, {});
  process.node->on_message(kHonestPeer, std::move(message), now_);
  collect(server);
  for (const Queue queue : {kIoTasks, kTasks}) {
    for (const auto& work : std::exchange(process.queues[queue], {})) work();
  }
  process.queues = others;
}

}  // namespace shardstep::fuzz
