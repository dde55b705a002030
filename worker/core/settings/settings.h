#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "common/job/manifest.h"
#include "common/net/access.h"
#include "common/net/address.h"
#include "shardstep/options.h"

namespace shardstep {

/// Options with every gap filled from the environment, and checked.
struct Settings {
  /// Throws UsageError, naming the argument or variable at fault.
  explicit Settings(const Options& options);

  Duration timeout() const { return std::chrono::milliseconds(timeout_ms); }
  /// What messages call this worker.
  std::string label() const { return worker_label(rank, worker_name); }

  /// For a job whose chunks hold so many bytes in all, or 0 for a process group.
  uint32_t chunk_bytes_for(uint64_t model_bytes) const;

  std::vector<Address> servers;
  /// The job's name without and with Options::name.
  std::string run;
  std::string job;
  uint32_t rank = 0;
  uint32_t world_size = 1;
  uint32_t timeout_ms = 0;
  /// Nothing if chunk_bytes_for() is to choose.
  std::optional<uint32_t> chunk_bytes;
  /// As in JobSpec.
  uint32_t cut_for = 0;
  uint32_t replicas = 1;
  /// Whether every server is on loopback.
  bool is_local = false;
  Resume resume = Resume::Allow;
  bool resume_is_given = false;
  /// Whether the script itself names the job, and not its environment.
  bool job_is_given = false;
  uint64_t checkpoint_every = 0;
  double checkpoint_seconds = 0;
  uint32_t checkpoint_keep = 0;
  /// Nothing if the optimizer's class is to decide.
  std::optional<bool> steps_on_workers;
  Mode mode = Mode::Sync;
  /// The gradients in a step.
  uint32_t slots = 1;
  int max_staleness = -1;
  bool scale_by_staleness = false;
  uint64_t seed = 0;
  /// 0 if there is no moving average.
  double ema_decay = 0;
  /// Empty in a fixed job.
  std::string worker_name;
  double grace_seconds = 0;
  Access access;
  uint64_t shared_memory = 0;
  uint32_t connections = 1;
  /// Nothing if the job is to decide.
  std::optional<bool> host_sums;
  bool bf16_gradients = false;
  bool bf16_weights = false;
  Codec codec = Codec::None;
  // All 0 unless the mode is Local.
  uint32_t local_steps = 0;
  uint32_t fragments = 0;
  uint32_t delay = 0;
  double outer_lr = 0;
  double outer_momentum = 0;
  /// This worker's place among those of its host.
  int local_rank = 0;
  /// If set, a model on the host trains through a TestDevice.
  std::optional<int> test_device_seed;
};

}  // namespace shardstep
