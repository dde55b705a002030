#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <unordered_map>

#include "common/base/clock.h"
#include "server/coordinator/coordinator.h"
#include "server/node/move_holds.h"
#include "server/relay/module_relay.h"
#include "server/replication/election.h"
#include "server/replication/membership.h"
#include "server/shard/backup.h"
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

  /// Shows the newest version of each shard and backup, unless a round is changing it.
  void inspect(
      const std::function<void(Epoch, const ShardLayout&, const ShardContents&)>& visit) const;

  /// Leaves out what only the shell knows.
  ServerStatus status(bool with_timeline, Time now) const;

  /// When on_tick() next has work. Never, on a server without jobs or remote modules.
  std::optional<Time> next_tick() const;
  /// Of the copies of shards that it has in memory.
  size_t shard_count() const;
  bool idle() const {
    return coordinators_.empty() && shards_.empty() && elections_.empty() && memberships_.empty() &&
           backups_.empty();
  }
  Effects take_effects() { return std::exchange(server_.effects, {}); }

 private:
  /// A run, and a shard's number.
  using CopyKey = std::pair<Epoch, uint32_t>;

  void dispatch(Peer from, Message& message);
  /// Null if the message is for nothing that is still going.
  JobStateMachine* role_for(Peer from, const Message& message) const;
  void on_attach(Peer from, const msg::Attach& request);
  void on_open(Peer from, Epoch epoch, const msg::Open& request);
  /// By name.
  std::map<std::string, msg::JobInfo> running_jobs() const;
  void on_stop(Peer from, const msg::StopJob& request);
  void on_delete(Peer from, const std::string& name);
  void refuse_other_server_list(const JobSpec& spec);
  /// These throw UnavailableError unless there is room.
  void check_job_limit(const JobSpec& spec, size_t place) const;
  void check_memory(const JobSpec& spec, size_t place, uint64_t needed) const;
  /// Parked copies count, but for those that a run is taking over, and those of `job`.
  uint64_t reserved_bytes(const std::string& job = {}) const;
  uint64_t free_bytes(const std::string& job = {}) const;
  void drop_older_runs(const Shard& newest);
  void add_shard(Epoch epoch, const JobSpec& spec, const ShardMap& map, uint32_t index);

  // In node_replicas.cc.
  /// Ignores a message that is about something else.
  void on_replica_message(Peer from, const Message& message);
  /// Returns true if it has answered, since the job is held or is not as the worker has it.
  bool turns_away(Peer from, const msg::Attach& request);
  /// Throws MismatchError if the job has replicas and `spec` has none.
  void check_replicas(const JobSpec& spec, uint64_t generation) const;
  void elect(Peer from, const msg::Attach& request);
  /// `spec` is null for a Hold.
  msg::Polled standing_in(const std::string& job, const JobSpec* spec) const;
  void send_with_folder(Peer to, Epoch epoch, const std::string& job, msg::Polled answer);
  void on_claim(Peer from, Epoch epoch, const msg::Claim& claim);
  void add_copies(Membership& membership);
  /// Resigns, and tells elections `why` for so long.
  void stand_aside(Membership& membership, const std::string& why, Duration duration);
  void on_hold(Peer from, const msg::Hold& request);
  /// Ends the parts of a run whose election, coordinator or membership has.
  void settle_replicas();

  void refuse(Peer from, Epoch epoch, const Error& error);
  void lose(Peer peer, const std::string& what);
  /// Delivers messages between this server's own coordinators and shards, and drops finished ones.
  void settle();
  std::vector<JobStateMachine*> live_roles() const;

  Options options_;
  ServerContext server_;
  ModuleRelay relay_{server_, options_.first_epoch};
  uint64_t next_epoch_;
  bool shutting_down_ = false;
  uint64_t refusals_ = 0;
  uint64_t runs_ = 0;
  std::map<Epoch, std::unique_ptr<Coordinator>> coordinators_;
  ParkedCopies parked_{server_};
  MoveHolds holds_{server_};
  std::map<CopyKey, std::unique_ptr<Shard>> shards_;
  std::map<CopyKey, std::unique_ptr<Backup>> backups_;
  std::map<Epoch, std::unique_ptr<Election>> elections_;
  std::map<Epoch, std::unique_ptr<Membership>> memberships_;
  /// By job: why it could not join a run, and until when elections are told so.
  std::map<std::string, std::pair<std::string, Time>> unfit_;
  /// Only for the peers of jobs.
  std::unordered_map<Peer, Time> last_heard_;
  Time next_tick_;
  /// While it is shorter than a job's heartbeat interval, heartbeats look for a closed connection.
  Duration probe_interval_ = std::chrono::hours(1);
};

}  // namespace shardstep
