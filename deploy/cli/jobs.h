#pragma once

#include <string>
#include <vector>

#include "common/access.h"

namespace shardstep {

/// Where `shardstep jobs` looks: in data folders if any are given, else on running servers.
struct JobSource {
  std::string servers;
  std::vector<std::string> data_dirs;
  Access access;
};

void list_jobs(const JobSource& source, bool as_json);
/// Throws unless each job exists and none is running.
void delete_jobs(const JobSource& source, const std::vector<std::string>& names);

}  // namespace shardstep
