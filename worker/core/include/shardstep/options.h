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
  /// not depend on it. SHARDSTEP_CHUNK_BYTES, else 1 MiB.
  std::optional<int64_t> chunk_bytes;
  /// Whether every worker gets rank 0's buffers at the start and with each step.
  bool broadcast_buffers = true;
  /// Keeps the parameters that are frozen at the start off the servers. Workers then only compare
  /// hashes of them, and they can never be trained.
  bool local_frozen = false;
};

/// This worker's place, from RANK and WORLD_SIZE, else from the variables of Slurm or of an
/// indexed Kubernetes Job, else 0 of 1. Throws UsageError.
int rank();
int world_size();

}  // namespace shardstep
