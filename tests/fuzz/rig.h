#pragma once

#include <array>
#include <deque>
#include <functional>
#include <map>
#include <optional>
#include <set>

#include "server/node/node.h"
#include "tests/sim/disk.h"

namespace shardstep::fuzz {

/// One server's side of a connection.
struct End {
  uint32_t server = 0;
  Peer peer = 0;
  bool operator==(const End&) const = default;
  bool operator<(const End& other) const {
    return std::pair(server, peer) < std::pair(other.server, other.peer);
  }
};

/// An encoded message, and the connection that it is on.
struct Packet {
  Packet(End on, const Message& message);

  /// These two are only for a sound header.
  wire::Body type() const { return wire::GetEnvelope(header.data())->body_type(); }
  Message decode() const { return Message::decode(header, payload); }

  End end;
  Bytes header;
  Bytes payload;
};

/// Two real Nodes, "server:1" and "server:2", with their disks in memory. Their tasks, their
/// I/O tasks and what they send each other wait in queues until settle().
///
/// Each also has an honest job of its own, which nothing that other peers do may harm.
class Rig {
 public:
  static constexpr uint32_t kServers = 2;
  static constexpr const char* kDataDir = "/dev/null/fuzzed";
  static constexpr Peer kHonestPeer = 1U << 19U;
  enum Queue { kLinks, kTasks, kIoTasks, kQueues };

  Rig();

  /// Gets each packet on its way to a server. It may deliver() that, or anything else.
  std::function<void(const Packet&)> relay = [this](const Packet& packet) { deliver(packet); };
  /// Gets what the servers send to others than each other.
  std::function<void(End, Message&)> on_answer = [](End, Message&) {};

  void deliver(const Packet& packet);
  void settle();
  /// The next `turns` calls of settle() leave that queue alone.
  void hold(uint32_t server, Queue queue, uint32_t turns) { held_[server][queue] = turns; }

  /// What later comes on `end` is from a new peer.
  void hang_up(End end);
  void wait(Duration duration);
  /// Kills the server and starts it again. Its disk keeps what was synced.
  void restart(uint32_t server);
  void shut_down(uint32_t server);
  void save_all(uint32_t server);
  sim::Disk& disk(uint32_t server) { return disks_[server]; }

  Time now() const { return now_; }
  /// The warnings that the servers have logged.
  const std::string& warnings() const { return warnings_; }

  /// Throws unless the honest jobs are sound, and the servers can be rid of all others.
  void finish();

 private:
  struct Process {
    std::optional<Node> node;
    std::array<std::deque<std::function<void()>>, kQueues> queues;
    std::set<Peer> peers;
    /// By the first number that a connection had.
    std::map<Peer, Peer> renamed;
    /// Of the honest job, until the server is told to stop.
    Epoch honest_epoch = Epoch::kNone;
    std::vector<float> honest_answers;
  };

  void start(uint32_t server);
  void collect(uint32_t server);
  void answer(End end, Message& message);
  void unlink(End end);
  void start_honest_job(uint32_t server);
  void finish_honest_job(uint32_t server);
  void honest_round(uint32_t server, uint64_t round, Operation operation, float value);
  void honest_send(uint32_t server, Message message);

  Time now_ = Time() + std::chrono::hours(1);
  std::array<sim::Disk, kServers> disks_{sim::Disk(false), sim::Disk(false)};
  std::array<Process, kServers> processes_;
  std::array<std::array<uint32_t, kQueues>, kServers> held_{};
  /// Between servers, in both directions.
  std::map<End, End> links_;
  Peer next_peer_ = 1U << 20U;
  std::set<std::string> job_names_;
  std::string warnings_;
};

}  // namespace shardstep::fuzz
