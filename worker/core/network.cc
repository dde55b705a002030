#include "worker/core/network.h"

#include <pthread.h>

#include <condition_variable>
#include <deque>
#include <mutex>
#include <thread>

#include <fmt/format.h>

#include "common/link.h"
#include "common/posix.h"

namespace shardstep {
namespace {

/// Messages read from one link before the rest of the loop has a turn.
constexpr int kBatch = 64;

/// Returns true if there is nothing more to read.
bool read_messages(Link& link, size_t index, Client& client) {
  for (int i = 0; i < kBatch; ++i) {
    auto frames = receive(link.socket(), false);
    if (!frames) return true;
    try {
      client.on_message(index, std::move(*frames).decode(), Clock::now());
    } catch (const ProtocolError& error) {
      client.on_bad_message(index, error, Clock::now());
    }
  }
  return false;
}

void read_news(Link& link, size_t index, Client& client) {
  while (const auto news = link.next_news()) {
    if (news == Link::News::kConnected) {
      client.on_connected(index);
    } else {
      client.on_disconnected(index, describe(*news), Clock::now());
    }
  }
}

class ZmqConnection final : public Connection {
 public:
  ZmqConnection(std::vector<Address> servers, Client client);
  ~ZmqConnection() override { ZmqConnection::join(); }

  void post(Command command) override;
  std::optional<ClientEvent> next(Duration patience) override;
  void join() override {
    if (thread_.joinable()) thread_.join();
  }

 private:
  void run(const std::vector<Address>& servers, Client& client);
  std::vector<Command> take_commands();
  void deliver(std::vector<ClientEvent> events);

  Doorbell doorbell_;
  std::mutex mutex_;
  std::condition_variable arrived_;
  std::vector<Command> commands_;
  std::deque<ClientEvent> events_;
  std::thread thread_;
};

ZmqConnection::ZmqConnection(std::vector<Address> servers, Client client)
    : thread_([this, servers = std::move(servers), client = std::move(client)]() mutable {
        pthread_setname_np(pthread_self(), "shardstep-link");
        try {
          run(servers, client);
        } catch (const std::exception& error) {
          deliver({UnavailableError(fmt::format("the network failed: {}", error.what()))});
        }
      }) {}

void ZmqConnection::run(const std::vector<Address>& servers, Client& client) {
  zmq::context_t context(1, static_cast<int>(3 * (limits::kServers + 1)));
  std::deque<Link> links;
  std::vector<zmq::pollitem_t> items;
  for (size_t i = 0; i <= client.control_link(); ++i) {
    Link& link = links.emplace_back(context, servers[i % servers.size()]);
    items.push_back(link.message_item());
    items.push_back(link.news_item());
  }
  items.push_back({nullptr, doorbell_.fd(), ZMQ_POLLIN});

  while (!client.stopped()) {
    poll(items, client.next_tick());
    // The control link comes first, and a link's messages before news of its end, so that the
    // first cause of a failure is the one reported.
    for (size_t i = links.size(); i-- > 0;) {
      const bool has_news = items[2 * i + 1].revents != 0;
      if (!has_news && items[2 * i].revents == 0) continue;
      if (read_messages(links[i], i, client) && has_news) read_news(links[i], i, client);
    }
    if (items.back().revents != 0) {
      for (const Command& command : take_commands()) command(client, Clock::now());
    }
    client.on_tick(Clock::now());

    Client::Effects effects = client.take_effects();
    for (const auto& [link, message] : effects.sends) send(links[link].socket(), message);
    for (const std::string& note : effects.notes) say(note);
    deliver(std::move(effects.events));
  }
}

void ZmqConnection::post(Command command) {
  {
    const std::lock_guard lock(mutex_);
    commands_.push_back(std::move(command));
    if (commands_.size() > 1) return;
  }
  doorbell_.ring();
}

std::vector<Connection::Command> ZmqConnection::take_commands() {
  doorbell_.clear();
  const std::lock_guard lock(mutex_);
  return std::exchange(commands_, {});
}

void ZmqConnection::deliver(std::vector<ClientEvent> events) {
  if (events.empty()) return;
  {
    const std::lock_guard lock(mutex_);
    for (ClientEvent& event : events) events_.push_back(std::move(event));
  }
  arrived_.notify_one();
}

std::optional<ClientEvent> ZmqConnection::next(Duration patience) {
  std::unique_lock lock(mutex_);
  if (!arrived_.wait_for(lock, patience, [this] { return !events_.empty(); })) return std::nullopt;
  ClientEvent event = std::move(events_.front());
  events_.pop_front();
  return event;
}

class ZmqNetwork final : public Network {
 public:
  std::unique_ptr<Connection> connect(const std::vector<Address>& servers, Client client) override {
    return std::make_unique<ZmqConnection>(servers, std::move(client));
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
  const std::string line = fmt::format("shardstep: {}\n", text);
  static_cast<void>(std::fwrite(line.data(), 1, line.size(), stderr));
}

}  // namespace shardstep
