#pragma once

#include <map>
#include <vector>

#include "common/posix.h"
#include "common/transport.h"
#include "server/node.h"
#include "server/task_pool.h"

namespace shardstep {

/// The shell that runs a Node on ZeroMQ, a thread pool and the clock. One thread, the one in
/// run(), owns the Node and every socket.
class Daemon {
 public:
  /// Starts listening. Throws UnavailableError.
  Daemon(Address address, unsigned threads, const Node::Options& options);

  /// With the real port, if 0 was asked for.
  const Address& address() const { return address_; }

  /// Serves until `stop_fd` is readable.
  void run(int stop_fd);

 private:
  /// Returns true if the socket has nothing more to read.
  bool read_from(zmq::socket_t& socket, std::optional<Peer> dialled);
  void apply_effects();
  void connect(const Effects::Dial& request);
  void transmit(const Effects::Send& request);

  Address address_;
  Node node_;
  zmq::context_t context_;
  zmq::socket_t router_;
  std::map<Peer, zmq::socket_t> dialled_;
  /// Peers that a send found gone. What they sent before is read first.
  std::vector<Peer> gone_;
  TaskPool pool_;
};

}  // namespace shardstep
