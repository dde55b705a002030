#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <unordered_map>

#include "common/clock.h"
#include "server/coordinator.h"
#include "server/effects.h"
#include "server/shard.h"

namespace shardstep {

/// All that a server does, as a state machine without I/O: events and the time go in, and Effects
/// come out. It holds the coordinators and shards of the server's jobs, and watches their peers.
/// Nothing that a peer sends makes it throw.
class Node {
 public:
  struct Options {
    uint64_t server_id = 0;
    /// Random. Job ids count up from it.
    uint64_t first_job_id = 1;
    /// For all jobs together.
    uint64_t memory_limit = UINT64_MAX;
  };

  explicit Node(const Options& options) : options_(options), next_job_id_(options.first_job_id) {}

  void on_message(Peer from, Message message, Time now);
  /// `from` sent something that does not decode.
  void on_bad_message(Peer from, const Error& error);
  void on_disconnect(Peer peer);
  void on_task_done(ChunkTask task);
  /// Does what is due at `now`. Calling it early is harmless.
  void on_tick(Time now);

  /// When on_tick() next has work. Never, on a server without jobs.
  std::optional<Time> next_tick() const;
  size_t shard_count() const { return shards_.size(); }
  bool idle() const { return coordinators_.empty() && shards_.empty(); }
  Effects take_effects() { return std::exchange(effects_, {}); }

 private:
  void dispatch(Peer from, Message& message);
  void on_attach(Peer from, const msg::Attach& request);
  void on_open(Peer from, JobKey key, const msg::Open& request);
  void refuse_other_server_list(const JobSpec& spec);
  std::unique_ptr<Shard> make_shard(JobKey key, const msg::Open& request);
  void refuse(Peer from, JobKey job, const Error& error);
  void lose(Peer peer, const std::string& what);
  /// Delivers messages between this server's own coordinators and shards, and drops finished ones.
  void settle();
  std::vector<JobRole*> live_roles() const;

  Options options_;
  uint64_t next_job_id_;
  Peer next_dialled_peer_ = kFirstDialledPeer;
  Effects effects_;
  /// By job id.
  std::map<uint64_t, std::unique_ptr<Coordinator>> coordinators_;
  std::map<uint64_t, std::unique_ptr<Shard>> shards_;
  /// Only for the peers of jobs.
  std::unordered_map<Peer, Time> last_heard_;
  Time next_tick_;
};

}  // namespace shardstep
