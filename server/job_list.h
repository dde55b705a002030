#pragma once

#include <filesystem>
#include <vector>

#include "common/message.h"

namespace shardstep {

/// The jobs that have files in some data folders, which need not be all of a cluster's.
std::vector<msg::JobInfo> describe_jobs(const std::vector<std::filesystem::path>& data_dirs);

}  // namespace shardstep
