#pragma once

#include <optional>

#include "common/job/placement.h"

namespace shardstep {

/// The memory that a shard sets aside for a run.
struct ShardBudget {
  /// For shard `index`, on a server that has `free` bytes. The result may be more than that.
  /// `table_memory` is the server's setting.
  ShardBudget(const JobSpec& spec, const Placement& placement, uint32_t index, uint64_t free,
              std::optional<uint64_t> table_memory, bool is_backup = false);

  /// Nearly the least `total` of the average shard, without the cost of a Placement.
  static uint64_t estimate(const JobSpec& spec);

  /// Rows beyond it go to disk.
  uint64_t for_rows;
  /// As in Register.
  uint32_t window;
  uint64_t total = 0;
};

}  // namespace shardstep
