#pragma once

#include "deploy/cli/run/supervisor.h"

namespace shardstep {

/// `shardstep run`. An empty job name or data folder in `plan` gets a fresh one, and a fresh
/// folder is removed afterwards. Returns the exit code.
int run_locally(RunPlan plan);

}  // namespace shardstep
