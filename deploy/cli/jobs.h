#pragma once

#include <string>
#include <vector>

#include "common/net/access.h"

namespace shardstep {

/// Where `shardstep jobs` looks: in data folders if any are given, else on running servers.
struct JobSource {
  std::string servers;
  std::vector<std::string> data_dirs;
  Access access;
};

void list_jobs(const JobSource& source, bool as_json);
/// Returns once each job is saved and idle. Throws, and stops nothing, unless each exists.
void stop_jobs(const JobSource& source, const std::vector<std::string>& names);
/// Throws, and removes nothing, unless each job exists, is not running, and has all its shards in
/// `source`. With `force`, shards may be missing.
void delete_jobs(const JobSource& source, const std::vector<std::string>& names, bool force);

}  // namespace shardstep
