#pragma once

#include <optional>
#include <vector>

#include "common/wire/message.h"
#include "storage/checkpoint/job_folder.h"

namespace shardstep {

/// What a run inherits from the earlier runs of its job.
struct RestoredJob {
  Origin origin = Origin::New;
  Progress progress;
  StateIndex index;
  uint64_t job_id = 0;
  uint64_t runs = 0;
  /// The complete checkpoints that are not known to be damaged, newest first.
  std::vector<CheckpointName> checkpoints;
  /// The highest in any server's folder.
  uint64_t last_serial = 0;
  /// The run's first.
  uint64_t round = 0;
  /// Set if the shards had the job in memory.
  std::optional<msg::Describe> description;
};

}  // namespace shardstep
