#pragma once

#include <cstdint>
#include <optional>
#include <string>

namespace shardstep {

/// How a worker finds its job. A setting that is left out comes from the environment variable
/// named beside it.
struct Options {
  /// Tells apart two optimizers of one program. Each is a job of its own, named "JOB/NAME".
  std::string name;
  /// "host:port,host:port", in the same order on every worker. SHARDSTEP_SERVERS.
  std::optional<std::string> servers;
  /// Workers that give the same name train together. SHARDSTEP_JOB, else "default".
  std::optional<std::string> job;
  /// As rank() and world_size().
  std::optional<int> rank;
  std::optional<int> world_size;
  /// Seconds to wait for the job to start, and for a silent peer. Waiting for a peer that is
  /// alive has no limit. SHARDSTEP_TIMEOUT, else 60.
  std::optional<double> timeout;
  /// The most bytes in one message. Smaller chunks overlap better and cost more each. Results do
  /// not depend on it, but for int8 with step_on="workers". SHARDSTEP_CHUNK_BYTES, else 1 MiB if
  /// every server is on loopback and 64 to 256 KiB if not, by the size of the model; twice that
  /// with int8 and int4.
  std::optional<int64_t> chunk_bytes;
  /// Whether every worker gets rank 0's buffers at the start and with each step.
  bool broadcast_buffers = true;
  /// Keeps the parameters that are frozen at the start off the servers. Workers then only compare
  /// hashes of them, and they can never be trained.
  bool local_frozen = false;
  /// Where the optimizer runs. On "workers" it may be of any class, and each gradient is the
  /// average when backward returns. SHARDSTEP_STEP_ON, else "servers" if they have that optimizer.
  std::optional<std::string> step_on;

  /// What to do if the servers have a checkpoint of the job: "allow" resumes from it and says so,
  /// "never" refuses to, and "must" refuses to start without one. SHARDSTEP_RESUME, else "allow".
  std::optional<std::string> resume;
  /// Steps between checkpoints; 0 is never. SHARDSTEP_CHECKPOINT_EVERY, else 0.
  std::optional<int64_t> checkpoint_every;
  /// The most seconds between checkpoints; 0 is no limit. SHARDSTEP_CHECKPOINT_SECONDS, else 600.
  std::optional<double> checkpoint_seconds;
  /// How many of the newest checkpoints stay on disk. SHARDSTEP_CHECKPOINT_KEEP, else 3.
  std::optional<int> checkpoint_keep;

  /// "sync"; "async" for Hogwild, where no worker waits for another; or "local" for slow links,
  /// where each worker takes many steps by itself. SHARDSTEP_MODE, else "sync".
  std::optional<std::string> mode;
  /// For "async": the most updates that may come between a worker's read of the weights and its own
  /// update. Workers wait to keep to it. SHARDSTEP_MAX_STALENESS, else no limit.
  std::optional<int> max_staleness;
  /// For "async": divides the learning rate of each update by one more than its staleness.
  bool scale_by_staleness = false;

  /// Makes the job elastic: a step is this many gradients, whichever workers compute them. See
  /// Job::slots(). For "local" it is the most workers at once, by default 16. SHARDSTEP_SLOTS.
  std::optional<int> slots;
  /// What Job::slots() and Job::loader() seed the generators and the data's order from.
  uint64_t seed = 0;

  /// A file with the cluster's token, or with a client's key. Else SHARDSTEP_TOKEN,
  /// SHARDSTEP_TOKEN_FILE, SHARDSTEP_KEY or SHARDSTEP_KEY_FILE.
  std::optional<std::string> token_file;
  std::optional<std::string> key_file;

  /// The most bytes of gradients to put in memory shared with servers of this host. With 0
  /// everything goes over TCP. SHARDSTEP_SHARED_MEMORY, else half the host's memory.
  std::optional<int64_t> shared_memory;
  /// How many TCP connections share the traffic with each server. SHARDSTEP_CONNECTIONS, else 1.
  std::optional<int> connections;
  /// "fp32", or "bf16" to halve the traffic and round what travels: also "bf16-gradients" and
  /// "bf16-weights". "int8" quarters it, and for "local" "int4" leaves an eighth. Master weights
  /// stay float32. SHARDSTEP_WIRE, else "fp32".
  std::optional<std::string> wire;
  /// Whether the workers of a host sum their gradients, so that its link carries only one. That
  /// changes the order of the sum. "auto" is on for a new fixed job with several hosts, and as it
  /// was for a stored one; or "on" or "off". SHARDSTEP_HOST_SUMS, else "auto".
  std::optional<std::string> host_sums;

  /// Has the servers keep a moving average of the weights and buffers, which after each step is
  /// `ema_decay * average + (1 - ema_decay) * value`. It begins as the first weights.
  /// SHARDSTEP_EMA_DECAY.
  std::optional<double> ema_decay;
  /// What logs, errors and the status call this worker of an elastic, asynchronous or local job.
  /// SHARDSTEP_WORKER_NAME, else its host and process id, and its rank if it has one.
  std::optional<std::string> worker_name;
  /// Seconds for which an elastic worker's loop puts off a SIGTERM, to deliver its slot first. A
  /// program's own handler is left alone. For "local", seconds for which a round waits for a slow
  /// worker. SHARDSTEP_GRACE, else 20.
  std::optional<double> grace;

  /// For "local": the steps between two synchronisations of a weight. SHARDSTEP_LOCAL_STEPS, else
  /// 100.
  std::optional<int> local_steps;
  /// Of the servers' SGD, with Nesterov momentum, over the workers' mean change.
  /// SHARDSTEP_OUTER_LR, else 0.7, and SHARDSTEP_OUTER_MOMENTUM, else 0.5.
  std::optional<double> outer_lr;
  std::optional<double> outer_momentum;
  /// The parts of the model that are synchronised in turn. SHARDSTEP_FRAGMENTS, else 4.
  std::optional<int> fragments;
  /// The steps for which a worker trains on while a fragment is away. Its answer is then merged
  /// half and half with the worker's weights, which with 0 it replaces. SHARDSTEP_DELAY, else
  /// 0.
  std::optional<int> delay;

  /// On how many servers each shard and each checkpoint is kept. With 2, and three servers or more,
  /// the job outlives any one of them. SHARDSTEP_REPLICAS, else 1.
  std::optional<int> replicas;
};

/// This worker's place, from RANK and WORLD_SIZE, else from the variables of Slurm or of an
/// indexed Kubernetes Job, else 0 of 1. Throws UsageError.
int rank();
int world_size();

}  // namespace shardstep
