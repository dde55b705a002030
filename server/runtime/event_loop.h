#pragma once

#include <future>
#include <map>
#include <mutex>
#include <set>
#include <vector>

#include "common/os/posix.h"
#include "server/runtime/peer_connections.h"
#include "server/runtime/task_pool.h"

namespace shardstep {

/// The shell that runs a Node on ZeroMQ, threads and the clock. One thread, the one in run(), owns
/// the Node and every socket.
class EventLoop {
 public:
  struct Options {
    Address address;
    Access access;
    unsigned threads = 1;
    size_t connection_limit = SIZE_MAX;
    /// The most that all jobs may share with the workers of this host.
    uint64_t shared_memory = 0;
    /// From a signal to stop until run() gives up.
    Duration time_to_save{};
    Node::Options node;
  };

  /// Starts listening. Throws UnavailableError.
  EventLoop(Options options, ServerContext server);

  /// With the real port, if 0 was asked for.
  const Address& address() const { return options_.address; }

  /// Serves. A signal that asks_for_checkpoint() saves every job. Any other saves and ends them,
  /// and then it returns. The result is false if the time for that ran out.
  bool run(const SignalQueue& signals);

  /// For any other thread. Nothing if run() does not get round to it within seconds.
  std::optional<ServerStatus> ask_status(bool with_timeline);

 private:
  ServerContext with_outbound_pools(ServerContext server);
  void wait(int signal_fd);
  /// Gives freed memory back to the system when a run ends, and again once all is quiet.
  void return_memory(bool has_lost_shard);
  void on_signal(int signal);
  void on_message(Peer from, Message message);
  void read_links();
  void read_news(Peer peer, ReconnectingSocket& link);
  ServerStatus status(bool with_timeline) const;
  void answer_status_requests();
  void apply_effects();
  void connect(const Effects::Dial& request);
  void transmit(Effects::Send request);

  enum Item {
    kSignals,
    kTasks,
    kIoTasks,
    kStatus,
    kBoard,
    kFirstLink = kBoard + PeerConnections::kPollItems
  };

  const Time started_ = Clock::now();
  Options options_;
  /// Null without shared memory.
  std::unique_ptr<ShmListener> shm_listener_;
  Node node_;
  zmq::context_t context_;
  PeerConnections connections_;
  std::map<Peer, ReconnectingSocket> dialled_;
  /// In the order of Item, and then those of each of `dialled_`.
  std::vector<zmq::pollitem_t> items_;
  /// As in Effects::Dial.
  std::set<Peer> giving_up_;
  std::vector<Peer> lost_links_;
  std::optional<Time> exit_by_;
  Time trim_at_ = Time::max();
  ThrottledLog refusals_;

  WakeupFd status_bell_;
  std::mutex status_mutex_;
  std::vector<std::pair<bool, std::promise<ServerStatus>>> status_requests_;

  TaskPool<ChunkTask> tasks_;
  /// A thread for each busy lane, so one job's slow disk work never holds up another's.
  TaskPool<IoTask> io_tasks_{"shardstep-disk", 0, 64};
};

}  // namespace shardstep
