#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "common/wire/message.h"

namespace shardstep {

/// The jobs that have files in some data folders, which need not be all of a cluster's.
std::vector<msg::JobInfo> describe_jobs(const std::vector<std::filesystem::path>& data_dirs);

/// The refusal to delete a job that is `in_use`.
UnavailableError still_running(const std::string& name);

}  // namespace shardstep
