#pragma once

#include <map>
#include <vector>

#include "common/link.h"
#include "common/posix.h"
#include "server/errand_pool.h"
#include "server/node.h"
#include "server/task_pool.h"

namespace shardstep {

/// The shell that runs a Node on ZeroMQ, threads and the clock. One thread, the one in run(), owns
/// the Node and every socket.
class Daemon {
 public:
  /// Starts listening. Throws UnavailableError.
  Daemon(Address address, unsigned threads, const Node::Options& options, Host host);

  /// With the real port, if 0 was asked for.
  const Address& address() const { return address_; }

  /// Serves. SIGUSR1 saves every job, and any other signal saves and ends them and then returns.
  /// The result is false if the time for that ran out.
  bool run(const SignalQueue& signals);

 private:
  void wait(int signal_fd);
  void on_signal(int signal);
  void read_sockets();
  /// Returns true if the socket has nothing more to read.
  bool read_from(zmq::socket_t& socket, std::optional<Peer> dialled);
  void apply_effects();
  void connect(const Effects::Dial& request);
  void transmit(const Effects::Send& request);

  enum Item { kSignals, kTasks, kErrands, kRouter, kClosings, kFirstLink };

  Address address_;
  Node node_;
  zmq::context_t context_;
  zmq::socket_t router_;
  Monitor closings_;
  std::map<Peer, Link> dialled_;
  /// In the order of Item, and then two for each of `dialled_`.
  std::vector<zmq::pollitem_t> items_;
  /// Peers that a send found gone. What they sent before is read first.
  std::vector<Peer> gone_;
  std::optional<Time> exit_by_;
  TaskPool tasks_;
  ErrandPool errands_;
};

}  // namespace shardstep
