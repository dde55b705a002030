#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "worker/core/net/client.h"
#include "worker/core/settings/settings.h"

namespace shardstep {

/// How often a wait lets the program see to its signals.
constexpr std::chrono::milliseconds kInterruptInterval(100);

/// A running Client, as the training thread sees it. Any thread may call it.
class ClientHandle {
 public:
  using Command = std::function<void(Client&, Time)>;

  virtual ~ClientHandle() = default;

  virtual void post(Command command) = 0;
  /// The next event, or nothing after `patience`.
  virtual std::optional<ClientEvent> next(Duration patience) = 0;
  /// Waits for the Client to stop, so it must have been told to. Later commands are never run.
  virtual void join() = 0;
  /// A block that this shard would read in place, or an empty one if it shares no memory.
  virtual Bytes shared_block(uint32_t /*shard*/, size_t /*size*/) { return {}; }
};

/// All of the outside world that a worker depends on, so that tests/sim can stand in for it.
class Network {
 public:
  virtual ~Network() = default;

  virtual std::unique_ptr<ClientHandle> connect(const Settings& settings, Client client) = 0;
  virtual Time now() = 0;
  virtual void sleep(Duration duration) = 0;
  virtual uint64_t random() = 0;
};

/// Runs each Client on ZeroMQ, in a thread that owns it and its sockets. So chunks and heartbeats
/// flow whatever the training thread is doing.
Network& zmq_network();

/// Writes one line for the user to standard error.
void say(const std::string& text);

}  // namespace shardstep
