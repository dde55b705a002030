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

/// This and stop_jobs() do without a minority of the servers, for jobs with replicas.
void list_jobs(const JobSource& source, bool as_json);
/// Returns once each job is saved and idle. Throws, and stops nothing, unless each exists.
void stop_jobs(const JobSource& source, const std::vector<std::string>& names);
/// Throws, and removes nothing, unless each job exists, is not running, and has all its shards in
/// `source`, and with replicas all its servers. With `force`, those may be missing.
void delete_jobs(const JobSource& source, const std::vector<std::string>& names, bool force);

}  // namespace shardstep
