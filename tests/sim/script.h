#pragma once

#include "tests/sim/judge.h"
#include "worker/core/net/network.h"

namespace shardstep::sim {

/// A training script from start to close(), on a real WorkerCore. It throws what the WorkerCore
/// throws. `connections` tells how many its worker has made, and so whether it has rejoined.
void run_script(const Plan& plan, uint32_t rank, Network& network, Judge& judge,
                const std::function<uint64_t()>& connections);

}  // namespace shardstep::sim
