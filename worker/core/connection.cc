#include "worker/core/connection.h"

#include <pthread.h>

#include <cstring>

#include <fmt/format.h>

#include "common/transport.h"

namespace shardstep {
namespace {

/// Messages read from one link before the rest of the loop has a turn.
constexpr int kBatch = 64;

/// A socket to one server, and the socket on which ZeroMQ tells what becomes of its connection.
class Link {
 public:
  Link(zmq::context_t& context, size_t index, const Address& address)
      : index_(index), monitor_(context, zmq::socket_type::pair) {
    const std::string endpoint = fmt::format("inproc://monitor-{}", index);
    monitor_.set(zmq::sockopt::linger, 0);
    monitor_.set(zmq::sockopt::rcvhwm, 0);
    monitor_.connect(endpoint);
    socket_ = dial(context, address, endpoint);
  }
  Link(const Link&) = delete;
  Link& operator=(const Link&) = delete;
  // ZeroMQ's I/O thread would block for ever on an event that nobody is left to take.
  ~Link() { zmq_socket_monitor(socket_.handle(), nullptr, 0); }

  zmq::socket_t& socket() { return socket_; }
  zmq::socket_t& monitor() { return monitor_; }

  /// Returns true if there is nothing more to read.
  bool read_messages(Client& client) {
    for (int i = 0; i < kBatch; ++i) {
      auto frames = receive(socket_, false);
      if (!frames) return true;
      try {
        client.on_message(index_, std::move(*frames).decode(), Clock::now());
      } catch (const ProtocolError& error) {
        client.on_bad_message(index_, error, Clock::now());
      }
    }
    return false;
  }

  void read_events(Client& client) {
    while (const auto frames = receive(monitor_, false)) {
      uint16_t event = 0;
      std::memcpy(&event, frames->header.data(), sizeof event);
      if (event == ZMQ_EVENT_CONNECTED) {
        int32_t fd = -1;
        std::memcpy(&fd, frames->header.data() + sizeof event, sizeof fd);
        keep_from_forked_children(fd);
        client.on_connected(index_);
        was_connected_ = true;
      } else if (event == ZMQ_EVENT_DISCONNECTED) {
        client.on_disconnected(index_, "hangs up without answering as a Shardstep server",
                               Clock::now());
      } else if (event == ZMQ_EVENT_CLOSED) {
        was_refused_ = true;
      } else if (event == ZMQ_EVENT_CONNECT_RETRIED && !was_connected_) {
        // An attempt that closed no socket never got as far as an address.
        client.on_disconnected(index_,
                               std::exchange(was_refused_, false)
                                   ? "refuses connections or cannot be reached"
                                   : "has a host name that does not resolve",
                               Clock::now());
      }
    }
  }

 private:
  size_t index_;
  zmq::socket_t monitor_;
  zmq::socket_t socket_;
  bool was_connected_ = false;
  bool was_refused_ = false;
};

}  // namespace

Connection::Connection(std::vector<Address> servers, Client client)
    : thread_([this, servers = std::move(servers), client = std::move(client)]() mutable {
        pthread_setname_np(pthread_self(), "shardstep-link");
        try {
          run(servers, client);
        } catch (const std::exception& error) {
          deliver({UnavailableError(fmt::format("the network failed: {}", error.what()))});
        }
      }) {}

void Connection::run(const std::vector<Address>& servers, Client& client) {
  zmq::context_t context(1, static_cast<int>(3 * (limits::kServers + 1)));
  std::deque<Link> links;
  std::vector<zmq::pollitem_t> items;
  for (size_t i = 0; i <= client.control_link(); ++i) {
    Link& link = links.emplace_back(context, i, servers[i % servers.size()]);
    items.push_back({link.socket().handle(), 0, ZMQ_POLLIN});
    items.push_back({link.monitor().handle(), 0, ZMQ_POLLIN});
  }
  items.push_back({nullptr, doorbell_.fd(), ZMQ_POLLIN});

  while (!client.stopped()) {
    poll(items, client.next_tick());
    // The control link comes first, and a link's messages before news of its end, so that the
    // first cause of a failure is the one reported.
    for (size_t i = links.size(); i-- > 0;) {
      const bool has_news = items[2 * i + 1].revents != 0;
      if (!has_news && items[2 * i].revents == 0) continue;
      if (links[i].read_messages(client) && has_news) links[i].read_events(client);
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

void Connection::post(Command command) {
  {
    const std::lock_guard lock(mutex_);
    commands_.push_back(std::move(command));
    if (commands_.size() > 1) return;
  }
  doorbell_.ring();
}

std::vector<Connection::Command> Connection::take_commands() {
  doorbell_.clear();
  const std::lock_guard lock(mutex_);
  return std::exchange(commands_, {});
}

void Connection::deliver(std::vector<ClientEvent> events) {
  if (events.empty()) return;
  {
    const std::lock_guard lock(mutex_);
    for (ClientEvent& event : events) events_.push_back(std::move(event));
  }
  arrived_.notify_one();
}

std::optional<ClientEvent> Connection::next(Duration patience) {
  std::unique_lock lock(mutex_);
  if (!arrived_.wait_for(lock, patience, [this] { return !events_.empty(); })) return std::nullopt;
  ClientEvent event = std::move(events_.front());
  events_.pop_front();
  return event;
}

void say(const std::string& text) {
  const std::string line = fmt::format("shardstep: {}\n", text);
  static_cast<void>(std::fwrite(line.data(), 1, line.size(), stderr));
}

}  // namespace shardstep
