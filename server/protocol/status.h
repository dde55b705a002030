#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "common/job/manifest.h"
#include "common/job/staleness.h"

// What a server knows of itself at one moment. Texts may come from peers, and hold any bytes.
// Counts run from the start of the job's run, or of the server.

namespace shardstep {

struct WorkerStatus {
  uint32_t seat = 0;
  uint32_t rank = 0;
  /// As in Attach.
  std::string name;
  /// "host:pid", as the worker tells it.
  std::string process;
  /// Time outside and inside calls that wait for the servers, as of its last heartbeat.
  double compute_seconds = 0;
  double wait_seconds = 0;
  bool waiting = false;
  double silent_seconds = 0;
};

/// A stretch of a job's recent past, on the clock of its first server.
struct Span {
  enum class Kind { kCompute, kWait, kStep, kCheckpoint };

  Kind kind = Kind::kStep;
  /// For kCompute and kWait.
  uint32_t seat = 0;
  uint64_t step = 0;
  /// Since the run began.
  int64_t start_us = 0;
  int64_t duration_us = 0;
};

struct CheckpointStatus {
  uint64_t step = 0;
  /// Since 1970. It is 0 for the checkpoint that the run resumed from.
  int64_t time_ms = 0;
  double seconds = 0;
};

/// The seconds of a step of late, for the average worker.
struct StepTime {
  double compute = 0;
  double other_workers = 0;
  double checkpoints = 0;
  /// The busiest shard's arithmetic, as far as the above leave time for it.
  double servers = 0;
  /// The rest.
  double link = 0;
  /// The one that the others mostly wait for.
  std::optional<uint32_t> slow_rank;
  /// What that worker is called in messages.
  std::string slow_worker;
  /// Empty if compute is nearly all.
  std::string advice;
  /// The advice is to step on the workers.
  bool is_clip_bound = false;

  double total() const { return compute + other_workers + checkpoints + servers + link; }
};

/// Of a job with replicas.
struct ReplicaStatus {
  uint64_t term = 0;
  /// Over all shards: how many copies short of `replicas` they are, and how many of those are being
  /// rebuilt.
  uint32_t missing = 0;
  uint32_t rebuilding = 0;
  /// Why the others are not. Empty if there are none.
  std::string shortfall;
  /// The addresses of the servers that the run is without.
  std::vector<std::string> absent;
};

/// Only the server that coordinates a job has it.
struct CoordinatorStatus {
  /// "starting", "restoring", "running" or "saving".
  std::string state;
  uint64_t step = 0;
  /// Over the last ten seconds or so.
  double steps_per_second = 0;
  double seconds_since_step = 0;
  std::optional<StepTime> step_time;
  /// Completes "waiting: ...". It is never empty.
  std::string waiting_for;
  std::optional<CheckpointStatus> checkpoint;
  /// Why the last attempt at one failed. Empty if it did not.
  std::string checkpoint_error;
  uint64_t checkpoint_failures = 0;
  uint64_t skipped_steps = 0;
  uint64_t workers_lost = 0;
  /// For an asynchronous job.
  Staleness staleness;
  std::optional<ReplicaStatus> replicas;
  std::vector<WorkerStatus> workers;
  /// Empty unless it was asked for.
  std::vector<Span> timeline;
};

struct ShardStatus {
  uint32_t index = 0;
  uint64_t reserved_bytes = 0;
  /// Of payloads from and to workers.
  uint64_t received_bytes = 0;
  uint64_t sent_bytes = 0;
  /// As "the gradient of rank 2 is still on its way". Empty if the shard holds nothing up.
  std::string waiting_for;
};

struct JobStatus {
  std::string name;
  Mode mode = Mode::Sync;
  /// "servers" or "workers". Empty for a process group, which has no optimizer.
  std::string step_on;
  uint32_t slots = 0;
  uint32_t shards = 0;
  std::optional<CoordinatorStatus> coordinator;
  /// Of a server that has several, the first one's index and the sums of the rest.
  std::optional<ShardStatus> shard;
  uint32_t replicas = 1;
  /// The shards that this server serves, keeps a backup of, and has in memory between two runs.
  std::vector<uint32_t> primaries;
  std::vector<uint32_t> backups;
  std::vector<uint32_t> parked;
  /// Why this server's election has not begun a run. Empty if it has none under way.
  std::string election;
};

struct ServerStatus {
  uint64_t server_id = 0;
  std::string address;
  /// "none", "token" or "key".
  std::string access;
  double uptime_seconds = 0;
  /// It is saving its jobs in order to stop.
  bool stopping = false;
  uint64_t memory_limit = 0;
  uint64_t memory_reserved = 0;
  uint64_t job_limit = 0;
  uint64_t connections = 0;
  uint64_t connection_limit = 0;
  uint64_t denied_connections = 0;
  uint64_t refused_requests = 0;
  uint64_t runs_started = 0;
  /// Those that are in memory.
  std::vector<JobStatus> jobs;
};

}  // namespace shardstep
