#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>
#include <optional>
#include <thread>
#include <vector>

#include "common/address.h"
#include "common/posix.h"
#include "worker/core/client.h"

namespace shardstep {

/// The shell that runs a Client on ZeroMQ. Its thread owns the Client and the sockets, so chunks
/// and heartbeats flow whatever the training thread is doing. Any thread may call it.
class Connection {
 public:
  using Command = std::function<void(Client&, Time)>;

  Connection(std::vector<Address> servers, Client client);
  ~Connection() { join(); }

  /// Waits for the Client to stop, so it must have been told to. Later commands are never run.
  void join() {
    if (thread_.joinable()) thread_.join();
  }

  void post(Command command);
  /// The next event, or nothing after `patience`.
  std::optional<ClientEvent> next(Duration patience);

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

/// Writes one line for the user to standard error.
void say(const std::string& text);

}  // namespace shardstep
