#pragma once

#include <cstddef>

#include "deploy/cli/doctor/finding.h"

namespace shardstep {

/// Checks what this host's system gives a worker of a job on so many servers, and a server.
void check_host(size_t servers, const OnFinding& report);

}  // namespace shardstep
