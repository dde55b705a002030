#pragma once

#include <deque>
#include <functional>
#include <map>
#include <random>
#include <tuple>
#include <vector>

#include <rocksdb/env.h>

#include "server/node/node.h"
#include "worker/core/net/client.h"

namespace shardstep::sim {

/// The real Nodes and Clients of one job, joined by encoded messages. A seed decides which
/// connection delivers next and when each task runs. Each connection keeps its order, as TCP does.
class Cluster {
 public:
  /// A message on its way.
  struct Packet {
    Bytes header;
    Bytes payload;
  };
  /// Gets each packet that is sent, and returns those to deliver in its place.
  using Meddler = std::function<std::vector<Packet>(const Packet&)>;

  Cluster(const JobSpec& spec, uint64_t seed);

  const Placement& placement() const { return *placement_; }
  Client& client(uint32_t rank) { return clients_[rank]; }
  Node& node(uint32_t server) { return nodes_[server]; }
  Time now() const { return now_; }
  void set_meddler(Meddler meddler) { meddler_ = std::move(meddler); }

  /// Delivers and runs until nothing is left to do.
  void settle();
  /// Lets time pass, with heartbeats.
  void wait(Duration duration);

  std::vector<ClientEvent> take_events(uint32_t rank) { return std::exchange(events_[rank], {}); }
  const std::vector<std::string>& notes() const { return notes_; }

 private:
  /// A client's link or a node's peer.
  struct End {
    bool is_client;
    uint32_t process;
    uint64_t link;
    bool operator<(const End& other) const {
      return std::tie(is_client, process, link) <
             std::tie(other.is_client, other.process, other.link);
    }
  };

  void connect(End dialler, uint32_t server);
  void collect_effects();
  void transmit(End from, const Message& message);
  void deliver(End to, const Packet& packet);

  std::shared_ptr<const Placement> placement_;
  std::mt19937_64 random_;
  Time now_;
  Meddler meddler_;
  std::unique_ptr<rocksdb::Env> disk_{rocksdb::NewMemEnv(rocksdb::Env::Default())};
  std::deque<Node> nodes_;
  std::deque<Client> clients_;
  std::map<End, End> other_end_;
  Peer next_peer_ = 1;
  /// By the receiving end. None is empty.
  std::map<End, std::deque<Packet>> in_flight_;
  std::vector<std::pair<uint32_t, ChunkTask>> tasks_;
  std::deque<std::pair<uint32_t, IoTask>> io_tasks_;
  std::vector<std::vector<ClientEvent>> events_;
  std::vector<std::string> notes_;
};

}  // namespace shardstep::sim
