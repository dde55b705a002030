#pragma once

#include <cstdint>
#include <filesystem>

namespace shardstep {

/// UINT64_MAX stands for no limit.
struct CgroupLimits {
  uint64_t memory_bytes = UINT64_MAX;
  /// The CPU quota, rounded up.
  uint64_t cores = UINT64_MAX;
};

/// The tightest limits of this process's cgroups and their ancestors, of version 1 and 2. `root` is
/// the folder that has proc and sys.
CgroupLimits read_cgroup_limits(const std::filesystem::path& root = "/");

}  // namespace shardstep
