#include "common/os/cgroup.h"

#include <algorithm>
#include <fstream>
#include <sstream>
#include <string>
#include <vector>

#include "common/base/arithmetic.h"

namespace shardstep {
namespace {

struct CgroupMount {
  /// The cgroup that `folder` shows. In a container it may be the container's own.
  std::filesystem::path top;
  std::filesystem::path folder;
  /// Separated by commas, among other options. Empty for version 2.
  std::string controllers;
};

/// mountinfo writes a space as \040.
std::string unescape_mount_path(std::string text) {
  for (size_t at = 0; (at = text.find('\\', at)) != std::string::npos; ++at) {
    const auto code = std::strtol(text.substr(at + 1, 3).c_str(), nullptr, 8);
    text.replace(at, 4, 1, static_cast<char>(code));
  }
  return text;
}

std::vector<CgroupMount> cgroup_mounts(const std::filesystem::path& root) {
  std::vector<CgroupMount> mounts;
  std::ifstream table(root / "proc/self/mountinfo");
  // "id parent device top folder options [tags] - type source options"
  for (std::string line; std::getline(table, line);) {
    std::istringstream fields(line);
    std::string skipped, top, folder, type, options;
    fields >> skipped >> skipped >> skipped >> top >> folder;
    while (skipped != "-" && fields) fields >> skipped;
    fields >> type >> skipped >> options;
    if (type != "cgroup" && type != "cgroup2") continue;
    const std::filesystem::path place = unescape_mount_path(folder);
    mounts.push_back(
        {unescape_mount_path(top), root / place.relative_path(), type == "cgroup" ? options : ""});
  }
  return mounts;
}

/// `controllers` is a field of /proc/self/cgroup.
bool has_hierarchy(const CgroupMount& mount, const std::string& controllers) {
  const std::string first = controllers.substr(0, controllers.find(','));
  return ("," + mount.controllers + ",").find("," + first + ",") != std::string::npos;
}

/// A file that is missing, or that says "max" or -1, sets no limit.
void apply_limits_in(const std::filesystem::path& folder, CgroupLimits& limits) {
  // Past memory.high, which is systemd's MemoryHigh, a process is slowed almost to a halt.
  for (const char* name : {"memory.max", "memory.high", "memory.limit_in_bytes"}) {
    if (uint64_t bytes = 0; std::ifstream(folder / name) >> bytes)
      limits.memory_bytes = std::min(limits.memory_bytes, bytes);
  }
  // Version 1 also tells of the ancestors that a container cannot see.
  std::ifstream statistics(folder / "memory.stat");
  std::string name;
  for (uint64_t bytes = 0; statistics >> name >> bytes;) {
    if (name == "hierarchical_memory_limit")
      limits.memory_bytes = std::min(limits.memory_bytes, bytes);
  }

  int64_t quota = 0;
  int64_t period = 0;
  if (!(std::ifstream(folder / "cpu.max") >> quota >> period)) {
    std::ifstream(folder / "cpu.cfs_quota_us") >> quota;
    std::ifstream(folder / "cpu.cfs_period_us") >> period;
  }
  if (quota > 0 && period > 0) {
    limits.cores = std::min<uint64_t>(limits.cores, divide_up(quota, period));
  }
}

}  // namespace

CgroupLimits read_cgroup_limits(const std::filesystem::path& root) {
  CgroupLimits limits;
  // A sandbox may show its limits here, and have no cgroups in /proc.
  for (const char* folder : {"sys/fs/cgroup", "sys/fs/cgroup/memory", "sys/fs/cgroup/cpu"})
    apply_limits_in(root / folder, limits);

  const std::vector<CgroupMount> mounts = cgroup_mounts(root);
  std::ifstream memberships(root / "proc/self/cgroup");
  for (std::string id, controllers, cgroup; std::getline(memberships, id, ':') &&
                                            std::getline(memberships, controllers, ':') &&
                                            std::getline(memberships, cgroup);) {
    for (const CgroupMount& mount : mounts) {
      const auto below = std::filesystem::path(cgroup).lexically_relative(mount.top);
      if (!has_hierarchy(mount, controllers) || below.empty() || *below.begin() == "..") continue;
      std::filesystem::path folder = mount.folder;
      apply_limits_in(folder, limits);
      for (const auto& name : below) apply_limits_in(folder /= name, limits);
    }
  }
  return limits;
}

}  // namespace shardstep
