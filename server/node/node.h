#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <unordered_map>

#include "common/base/clock.h"
#include "server/coordinator/coordinator.h"
#include "server/relay/module_relay.h"
#include "server/shard/shard.h"

namespace shardstep {

/// All that a server does, as a state machine without I/O: events and the time go in, and Effects
/// come out. It holds the coordinators and shards of the server's jobs, and watches their peers.
/// Nothing that a peer sends makes it throw.
class Node {
 public:
  struct Options {
    uint64_t server_id = 0;
    /// Random. Epochs count up from it.
    uint64_t first_epoch = 1;
    /// For all jobs together.
    uint64_t memory_limit = UINT64_MAX;
    /// For each job's rows, of which the rest go to disk. By default a quarter of what is free.
    std::optional<uint64_t> table_memory;
    /// Of those that are in memory at once.
    size_t job_limit = SIZE_MAX;
    /// For Welcome.
    std::string shm_listener;
  };

  Node(Options options, ServerContext server)
      : options_(std::move(options)),
        server_(std::move(server)),
        next_epoch_(options_.first_epoch) {
    server_.free_memory = [this] { return free_bytes(); };
  }

  void on_message(Peer from, Message message, Time now);
  /// `from` sent something that does not decode.
  void on_bad_message(Peer from, const Error& error);
  void on_disconnect(Peer peer);
  /// Some connection has closed, and the shell cannot tell which.
  void suspect_disconnect();
  void on_task_done(ChunkTask task, Time now);
  void on_io_task_done(const IoTask& io_task, Time now);
  /// Does what is due at `now`. Calling it early is harmless.
  void on_tick(Time now);

  /// Has every job that it coordinates or holds a shard of saved.
  void request_checkpoints(Time now);
  /// Ends and saves every job, and takes no more. It is done once it is idle().
  void shut_down(Time now);

  /// Shows each shard's newest version, unless a round is changing it.
  void inspect(
      const std::function<void(Epoch, const ShardLayout&, const ShardContents&)>& visit) const;

  /// Leaves out what only the shell knows.
  ServerStatus status(bool with_timeline, Time now) const;

  /// When on_tick() next has work. Never, on a server without jobs or remote modules.
  std::optional<Time> next_tick() const;
  size_t shard_count() const { return shards_.size(); }
  bool idle() const { return coordinators_.empty() && shards_.empty(); }
  Effects take_effects() { return std::exchange(server_.effects, {}); }

 private:
  void dispatch(Peer from, Message& message);
  void on_attach(Peer from, const msg::Attach& request);
  void on_open(Peer from, Epoch epoch, const msg::Open& request);
  /// By name.
  std::map<std::string, msg::JobInfo> running_jobs() const;
  void on_stop(Peer from, const msg::StopJob& request);
  void on_delete(Peer from, const std::string& name);
  void refuse_other_server_list(const JobSpec& spec);
  /// These throw UnavailableError unless there is room.
  void check_job_limit(const JobSpec& spec, size_t shard) const;
  void check_memory(const JobSpec& spec, size_t shard, uint64_t needed) const;
  uint64_t reserved_bytes() const;
  uint64_t free_bytes() const;
  void drop_older_runs(const Shard& newest);
  std::unique_ptr<Shard> make_shard(Epoch epoch, const msg::Open& request);
  void refuse(Peer from, Epoch epoch, const Error& error);
  void lose(Peer peer, const std::string& what);
  /// Delivers messages between this server's own coordinators and shards, and drops finished ones.
  void settle();
  std::vector<JobStateMachine*> live_roles() const;

  Options options_;
  ServerContext server_;
  ModuleRelay relay_{server_, options_.first_epoch};
  uint64_t next_epoch_;
  Peer next_dialled_peer_ = kFirstDialledPeer;
  bool shutting_down_ = false;
  uint64_t refusals_ = 0;
  uint64_t runs_ = 0;
  std::map<Epoch, std::unique_ptr<Coordinator>> coordinators_;
  std::map<Epoch, std::unique_ptr<Shard>> shards_;
  /// Only for the peers of jobs.
  std::unordered_map<Peer, Time> last_heard_;
  Time next_tick_;
  /// While it is shorter than a job's heartbeat interval, heartbeats look for a closed connection.
  Duration probe_interval_ = std::chrono::hours(1);
};

}  // namespace shardstep
