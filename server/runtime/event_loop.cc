#include "server/runtime/event_loop.h"

#include <malloc.h>

#include <spdlog/spdlog.h>

#include "common/os/signals.h"
#include "server/monitoring/reports.h"

namespace shardstep {
namespace {

/// A task this small takes less time than waking a thread for it.
constexpr uint32_t kInlineBytes = 64U << 10U;
/// Messages read from one link before the others have a turn.
constexpr int kBatch = 256;
/// How long a last message may take to leave.
constexpr int kLingerMs = 1000;
constexpr std::chrono::seconds kTimeForStatus(5);

/// Also tells the Node its name.
std::unique_ptr<ShmListener> open_shm_listener(EventLoop::Options& options) {
  if (options.shared_memory == 0) return nullptr;
  try {
    auto shm_listener = std::make_unique<ShmListener>();
    options.node.shm_listener = shm_listener->name();
    return shm_listener;
  } catch (const UnavailableError& error) {
    spdlog::warn("everything will go over TCP, and nothing through shared memory: {}",
                 error.what());
    return nullptr;
  }
}

/// One thread moves a few GB/s, which is about what two threads of the optimizer take.
int io_threads_beside(unsigned threads) {
  return static_cast<int>(std::clamp(threads / 2, 1U, 8U));
}

}  // namespace

EventLoop::EventLoop(Options options, ServerContext server)
    : options_(std::move(options)),
      shm_listener_(open_shm_listener(options_)),
      node_(options_.node, with_outbound_pools(std::move(server))),
      // Each link that it dials takes three sockets. An election dials every server.
      context_(io_threads_beside(options_.threads),
               static_cast<int>(1024 + 3 * (4 * options_.node.job_limit + limits::kServers))),
      connections_(context_, options_.address, options_.access, options_.connection_limit,
                   shm_listener_.get()),
      tasks_("shardstep-step", options_.threads, options_.threads) {}

// Shared memory seldom has huge pages, so it is used only while some worker may read it.
ServerContext EventLoop::with_outbound_pools(ServerContext server) {
  auto budget = std::make_shared<SharedBudget>();
  budget->limit = options_.shared_memory;
  budget->on_shortage = [](const std::string& text) { spdlog::warn("{}", text); };
  server.outbound_pool = [this, budget] {
    return BytePool(connections_.shares_memory() ? budget : nullptr);
  };
  server.shares_memory_with = [this](Peer peer) { return connections_.shares_memory_with(peer); };
  return server;
}

bool EventLoop::run(const SignalQueue& signals) {
  const PeerConnections::Deliver deliver = [this](Peer from, Message message) {
    on_message(from, std::move(message));
  };
  while (!exit_by_ || !node_.idle()) {
    if (exit_by_ && Clock::now() >= *exit_by_) return false;
    wait(signals.fd());
    const size_t shards_before = node_.shard_count();
    if (items_[kTasks].revents != 0) {
      for (ChunkTask& task : tasks_.take_done()) node_.on_task_done(std::move(task), Clock::now());
    }
    if (items_[kIoTasks].revents != 0) {
      for (const IoTask& io_task : io_tasks_.take_done())
        node_.on_io_task_done(io_task, Clock::now());
    }
    read_links();
    connections_.serve(std::span(items_).subspan(kBoard), node_, deliver);
    if (items_[kSignals].revents != 0) {
      while (const auto signal = signals.take()) on_signal(*signal);
    }
    node_.on_tick(Clock::now());
    apply_effects();
    if (items_[kStatus].revents != 0) answer_status_requests();
    return_memory(node_.shard_count() < shards_before);
  }
  return true;
}

// A run's connections and checkpoint threads outlast it, and free their memory in their own time.
void EventLoop::return_memory(bool has_lost_shard) {
  constexpr std::chrono::milliseconds kQuietTime(200);
  const bool has_had_event =
      std::any_of(items_.begin(), items_.end(), [](const auto& item) { return item.revents != 0; });
  if (has_lost_shard) malloc_trim(0);
  if (!node_.idle()) {
    trim_at_ = Time::max();
  } else if (has_had_event || has_lost_shard) {
    trim_at_ = Clock::now() + kQuietTime;
  } else if (Clock::now() >= trim_at_) {
    malloc_trim(0);
    trim_at_ = Time::max();
  }
}

void EventLoop::wait(int signal_fd) {
  items_ = {{nullptr, signal_fd, ZMQ_POLLIN},
            {nullptr, tasks_.fd(), ZMQ_POLLIN},
            {nullptr, io_tasks_.fd(), ZMQ_POLLIN},
            {nullptr, status_bell_.fd(), ZMQ_POLLIN}};
  connections_.add_poll_items(items_);
  for (auto& [peer, link] : dialled_) link.add_poll_items(items_);
  const Time next = std::min({node_.next_tick().value_or(Time::max()),
                              connections_.next_tick().value_or(Time::max()), trim_at_});
  poll(items_, !lost_links_.empty() ? Time() : next == Time::max() ? std::optional<Time>() : next);
}

void EventLoop::on_signal(int signal) {
  if (asks_for_checkpoint(signal)) {
    spdlog::info("saving every job, on {}", signal_name(signal));
    node_.request_checkpoints(Clock::now());
  } else if (!exit_by_) {
    notify_service_manager("STOPPING=1");
    if (!node_.idle()) spdlog::info("saving every job before stopping, on {}", signal_name(signal));
    exit_by_ = Clock::now() + options_.time_to_save;
    node_.shut_down(Clock::now());
  }
}

void EventLoop::on_message(Peer from, Message message) {
  const auto* request = message.as<msg::AskStatus>();
  if (request == nullptr) return node_.on_message(from, std::move(message), Clock::now());
  const ServerStatus now = status(request->timeline);
  const std::string json = request->timeline ? timeline_json(now) : status_json(now);
  connections_.send(from, Message({}, msg::Status{}, Bytes::copy_of(json.data(), json.size())));
}

void EventLoop::read_links() {
  auto items = std::span<const zmq::pollitem_t>(items_).subspan(kFirstLink);
  for (auto& [peer, link] : dialled_) {
    const bool is_ready =
        ReconnectingSocket::has_messages(items) || ReconnectingSocket::has_news(items);
    items = items.subspan(ReconnectingSocket::kPollItems);
    for (int i = 0; i < kBatch && is_ready; ++i) {
      auto frames = receive(link.socket(), false);
      if (!frames) {  // Only now, so that what it sent before it broke has been read.
        read_news(peer, link);
        break;
      }
      try {
        node_.on_message(peer, std::move(*frames).decode(), Clock::now());
      } catch (const ProtocolError& error) {
        node_.on_bad_message(peer, error);
      }
    }
  }
  for (const Peer peer : std::exchange(lost_links_, {})) node_.on_disconnect(peer);
}

void EventLoop::read_news(Peer peer, ReconnectingSocket& link) try {
  while (const auto news = link.next_news()) {
    if (news == ReconnectingSocket::News::kBroken ||
        (news != ReconnectingSocket::News::kConnected && giving_up_.contains(peer))) {
      lost_links_.push_back(peer);
    }
  }
} catch (const UnavailableError& error) {
  spdlog::warn("cannot dial another server: {}", error.what());
  lost_links_.push_back(peer);
}

ServerStatus EventLoop::status(bool with_timeline) const {
  ServerStatus status = node_.status(with_timeline, Clock::now());
  status.address = address().str();
  status.access = options_.access.kind();
  status.uptime_seconds = seconds(Clock::now() - started_);
  connections_.describe(status);
  return status;
}

std::optional<ServerStatus> EventLoop::ask_status(bool with_timeline) {
  std::future<ServerStatus> answer;
  {
    const std::lock_guard lock(status_mutex_);
    answer = status_requests_.emplace_back(with_timeline, std::promise<ServerStatus>())
                 .second.get_future();
  }
  status_bell_.ring();
  if (answer.wait_for(kTimeForStatus) != std::future_status::ready) return std::nullopt;
  return answer.get();
}

void EventLoop::answer_status_requests() {
  status_bell_.clear();
  const std::lock_guard lock(status_mutex_);
  for (auto& [with_timeline, promise] : std::exchange(status_requests_, {}))
    promise.set_value(status(with_timeline));
}

void EventLoop::apply_effects() {
  for (Effects effects = node_.take_effects(); !effects.empty(); effects = node_.take_effects()) {
    for (const auto& note : effects.notes) {
      if (note.is_refusal) {
        refusals_.warn(note.text);
      } else {
        spdlog::log(note.is_warning ? spdlog::level::warn : spdlog::level::info, "{}", note.text);
      }
    }
    for (const auto& request : effects.dials) connect(request);
    for (auto& request : effects.sends) transmit(std::move(request));
    for (const Peer peer : effects.hangups) {
      dialled_.erase(peer);
      giving_up_.erase(peer);
    }
    for (IoTask& io_task : effects.io_tasks) {
      std::string lane = io_task.lane;
      io_tasks_.submit(std::move(io_task), std::move(lane));
    }
    for (ChunkTask& task : effects.tasks) {
      if (task.bytes() * std::max<size_t>(task.inputs.size(), 2) > size_t{2} * kInlineBytes) {
        tasks_.submit(std::move(task));
      } else {
        task.run();
        node_.on_task_done(std::move(task), Clock::now());
      }
    }
  }
}

void EventLoop::connect(const Effects::Dial& request) {
  try {
    ReconnectingSocket& link =
        dialled_.try_emplace(request.peer, context_, request.address, options_.access)
            .first->second;
    link.socket().set(zmq::sockopt::linger, kLingerMs);
    if (request.gives_up) giving_up_.insert(request.peer);
  } catch (const std::exception& error) {
    spdlog::warn("cannot dial the server at {}: {}", request.address.str(), error.what());
    lost_links_.push_back(request.peer);
  }
}

void EventLoop::transmit(Effects::Send request) {
  if (request.peer < kFirstDialledPeer) {
    connections_.send(request.peer, std::move(request.message));
  } else if (const auto link = dialled_.find(request.peer); link != dialled_.end()) {
    if (!link->second.send(std::move(request.message))) lost_links_.push_back(request.peer);
  }
}

}  // namespace shardstep
