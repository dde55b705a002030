#pragma once

#include <deque>
#include <map>
#include <memory>
#include <random>

#include "server/node/node.h"
#include "tests/sim/disk.h"
#include "tests/sim/host_sockets.h"
#include "tests/sim/judge.h"
#include "tests/sim/wires.h"

namespace shardstep::sim {

class Server;

/// What every simulated process has around it.
struct Surroundings {
  const Plan& plan;
  Timeline& timeline;
  Wires& wires;
  Judge& judge;
  std::deque<Server>& servers;
  HostSockets& host_sockets;

  /// The one that `caller` reaches at "server:N".
  Server& server_at(const std::string& address, const Machine& caller) const;
  void trace(const std::string& who, const std::string& what) const;
};

/// Stands in for shardstep-server's EventLoop: a real Node, on simulated wires, threads and disk.
class Server {
 public:
  Server(const Surroundings& around, uint32_t index);

  Machine& machine() { return *machine_; }
  /// Connects `caller`, unless the server is down.
  bool accept(const std::shared_ptr<Socket>& caller);

  // It is started again `downtime` after each of these has ended it.
  void crash(Duration downtime);
  void terminate(Duration downtime);
  /// It comes back empty, under another id.
  void lose_disk(Duration downtime);
  void fill_disk(Duration duration);
  const Disk& disk() const { return disk_; }
  bool is_up() const { return process_ != nullptr; }
  uint64_t failed_reads() const { return failed_reads_; }

 private:
  /// All that a crash loses.
  struct Process {
    Process(const Node::Options& options, ServerContext host) : node(options, std::move(host)) {}

    Node node;
    std::map<Peer, std::shared_ptr<Socket>> sockets;
    std::map<std::string, std::deque<IoTask>> lanes;
    /// The push that each peer is waiting to hear of.
    std::map<Peer, size_t> pushes;
    std::map<Peer, uint32_t> shards;
    std::optional<Time> tick;
    std::optional<Duration> restart_after;
  };

  bool read_fails();
  void start();
  void stop(Duration downtime);
  /// Runs `work` then, unless the process has ended, and carries out what the Node asks.
  void schedule(Time when, std::function<void(Process&)> work);
  void apply_effects();
  std::shared_ptr<Socket> make_socket(Peer peer);
  void run_io_task(Process& process, const std::string& lane);
  void watch(Peer peer, Message& message);

  Surroundings around_;
  uint32_t index_;
  uint64_t id_ = index_ + 1;
  std::shared_ptr<Machine> machine_ = std::make_shared<Machine>();
  Disk disk_;
  /// Apart from the timeline's, so that how often RocksDB reads changes no other fault.
  std::mt19937_64 read_chance_;
  uint32_t read_faults_left_;
  uint64_t reads_left_to_fail_ = 0;
  uint64_t failed_reads_ = 0;
  std::shared_ptr<Process> process_;
  Peer next_peer_ = 1;
};

/// The names of the files on all their disks `but` one's.
std::multiset<std::string> files_of(const std::deque<Server>& servers, const Server* but);

}  // namespace shardstep::sim
