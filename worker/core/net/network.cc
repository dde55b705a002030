#include "worker/core/net/network.h"

#include <pthread.h>
#include <unistd.h>

#include <condition_variable>
#include <deque>
#include <mutex>
#include <thread>

#include <fmt/format.h>

#include "common/os/output_queue.h"
#include "common/os/posix.h"
#include "worker/core/host/host_links.h"
#include "worker/core/net/server_link.h"

namespace shardstep {
namespace {

class ZmqClientHandle final : public ClientHandle {
 public:
  ZmqClientHandle(Settings settings, Client client);
  ~ZmqClientHandle() override { ZmqClientHandle::join(); }

  void post(Command command) override;
  std::optional<ClientEvent> next(Duration patience) override;
  void join() override {
    if (thread_.joinable()) thread_.join();
  }

  Bytes shared_block(uint32_t shard, size_t size) override;

 private:
  void run(Client& client);
  using Lines = std::vector<std::unique_ptr<ServerLink>>;

  void dial(zmq::context_t& context, Lines& lines, const Client& client, size_t link);
  void turn(zmq::context_t& context, Lines& lines, Client& client);
  /// Opens, reads or closes the links to the other workers of this host.
  void serve_host(Client& client);
  void set_shared_pool(size_t shard, std::optional<BytePool> pool);
  std::vector<Command> take_commands();
  void deliver(std::vector<ClientEvent> events);

  const Settings settings_;
  const std::shared_ptr<SharedBudget> budget_ = std::make_shared<SharedBudget>();
  std::optional<HostLinks> host_links_;
  std::vector<zmq::pollitem_t> items_;
  WakeupFd wakeup_;
  std::mutex mutex_;
  /// By shard. Only the connection's thread changes them.
  std::vector<std::optional<BytePool>> shared_pools_;
  std::condition_variable arrived_;
  std::vector<Command> commands_;
  std::deque<ClientEvent> events_;
  std::thread thread_;
};

ZmqClientHandle::ZmqClientHandle(Settings settings, Client client)
    : settings_(std::move(settings)), thread_([this, client = std::move(client)]() mutable {
        pthread_setname_np(pthread_self(), "shardstep-link");
        try {
          run(client);
        } catch (const std::exception& error) {
          deliver({UnavailableError(fmt::format("the network failed: {}", error.what()))});
        }
      }) {}

void ZmqClientHandle::run(Client& client) {
  const size_t connections = settings_.servers.size() * settings_.connections + 1;
  // Each connection has three sockets, counting its monitor's.
  zmq::context_t context(static_cast<int>(std::min(settings_.connections, usable_cores())),
                         static_cast<int>(1024 + 3 * connections));
  budget_->limit = settings_.shared_memory;
  budget_->on_shortage = say;
  Lines lines;
  for (size_t i = 0; i <= client.control_link(); ++i) dial(context, lines, client, i);
  client.set_process(process_name());
  if (settings_.host_sums.value_or(true) && settings_.shared_memory > 0)
    client.offer_host_sums(host_id(), settings_.host_sums.has_value());

  // Before the links go, and so free blocks that a server may still be reading.
  const auto stop_sharing = [this] {
    for (size_t shard = 0; shard < shared_pools_.size(); ++shard)
      set_shared_pool(shard, std::nullopt);
    host_links_.reset();
  };
  try {
    while (!client.stopped()) turn(context, lines, client);
  } catch (...) {
    stop_sharing();
    throw;
  }
  stop_sharing();
}

void ZmqClientHandle::dial(zmq::context_t& context, Lines& lines, const Client& client,
                           size_t link) {
  {
    const std::lock_guard lock(mutex_);
    shared_pools_.resize(client.control_link());
    if (link < shared_pools_.size()) shared_pools_[link].reset();
  }
  lines.resize(client.control_link() + 1);
  lines[link] = std::make_unique<ServerLink>(context, settings_, link,
                                             parse_address(client.address_of(link)), budget_);
}

void ZmqClientHandle::turn(zmq::context_t& context, Lines& lines, Client& client) {
  items_ = {{nullptr, wakeup_.fd(), ZMQ_POLLIN}};
  for (const auto& server_link : lines) server_link->add_poll_items(items_);
  if (host_links_) host_links_->add_poll_items(items_);
  poll(items_, client.next_tick());
  // The control link comes first, so that the first cause of a failure is the one reported.
  for (size_t i = lines.size(); i-- > 0;) lines[i]->read(items_, client);
  serve_host(client);
  client.on_tick(Clock::now());
  if (items_.front().revents != 0) {
    for (const Command& command : take_commands()) command(client, Clock::now());
  }

  Client::Effects effects = client.take_effects();
  for (auto& [link, message] : effects.sends) lines[link]->send(std::move(message));
  for (const size_t link : effects.dials) dial(context, lines, client, link);
  if (host_links_) host_links_->send(std::move(effects.host_sends));
  for (const std::string& note : effects.notes) say(note);
  for (size_t shard = 0; shard < shared_pools_.size(); ++shard) {
    if (shared_pools_[shard]) continue;
    if (auto pool = lines[shard]->shared_pool()) set_shared_pool(shard, std::move(pool));
  }
  deliver(std::move(effects.events));
}

// It listens before the Client opens the shards, and so before the job can start.
void ZmqClientHandle::serve_host(Client& client) {
  const std::optional<Epoch> epoch = client.host_epoch();
  if (!epoch) return host_links_.reset();
  if (!host_links_) host_links_.emplace(*epoch, settings_.rank, budget_);
  if (client.host() == nullptr) return;
  const HostLinks::Deliver deliver = [&](uint32_t rank, std::optional<Message> message) {
    client.on_host_message(rank, std::move(message), Clock::now());
  };
  host_links_->connect(*client.host(), deliver);
  host_links_->read(items_, deliver);
}

void ZmqClientHandle::set_shared_pool(size_t shard, std::optional<BytePool> pool) {
  const std::lock_guard lock(mutex_);
  shared_pools_[shard] = std::move(pool);
}

Bytes ZmqClientHandle::shared_block(uint32_t shard, size_t size) {
  const std::lock_guard lock(mutex_);
  if (shard >= shared_pools_.size()) return {};
  const std::optional<BytePool>& pool = shared_pools_[shard];
  return pool && size >= kSmallestShmRef ? pool->take(size) : Bytes();
}

void ZmqClientHandle::post(Command command) {
  {
    const std::lock_guard lock(mutex_);
    commands_.push_back(std::move(command));
    if (commands_.size() > 1) return;
  }
  wakeup_.ring();
}

std::vector<ClientHandle::Command> ZmqClientHandle::take_commands() {
  wakeup_.clear();
  const std::lock_guard lock(mutex_);
  return std::exchange(commands_, {});
}

void ZmqClientHandle::deliver(std::vector<ClientEvent> events) {
  if (events.empty()) return;
  {
    const std::lock_guard lock(mutex_);
    for (ClientEvent& event : events) events_.push_back(std::move(event));
  }
  arrived_.notify_one();
}

std::optional<ClientEvent> ZmqClientHandle::next(Duration patience) {
  std::unique_lock lock(mutex_);
  if (!arrived_.wait_for(lock, patience, [this] { return !events_.empty(); })) return std::nullopt;
  ClientEvent event = std::move(events_.front());
  events_.pop_front();
  return event;
}

class ZmqNetwork final : public Network {
 public:
  std::unique_ptr<ClientHandle> connect(const Settings& settings, Client client) override {
    return std::make_unique<ZmqClientHandle>(settings, std::move(client));
  }
  Time now() override { return Clock::now(); }
  void sleep(Duration duration) override { std::this_thread::sleep_for(duration); }
  uint64_t random() override { return random_id(); }
};

}  // namespace

Network& zmq_network() {
  // Never destroyed, since an optimizer may outlive static objects.
  static auto* network = new ZmqNetwork();
  return *network;
}

void say(const std::string& text) {
  // The thread that sends heartbeats calls this too, so it must not wait long for a reader.
  OutputQueue& output = OutputQueue::of(STDERR_FILENO);
  output.write(fmt::format("shardstep: {}\n", text));
  output.flush_unless_stalled(std::chrono::milliseconds(250));
}

}  // namespace shardstep
