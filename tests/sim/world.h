#pragma once

#include "tests/sim/plan.h"

namespace shardstep::sim {

struct Outcome {
  /// Empty if every promise was kept and training finished.
  std::string violation;
  uint64_t events = 0;
  /// Not counting heartbeats.
  uint64_t messages = 0;
  /// Those that struck before training had finished.
  uint32_t faults = 0;
  uint64_t failed_reads = 0;
};

/// A small job of any kind, with faults.
Plan plan_for(uint64_t seed, Bug bug = Bug::kNone);

/// Runs real servers and workers under virtual time. The outcome depends on the plan alone.
Outcome simulate(const Plan& plan);

/// Says what went wrong, and gives the command that shows it again.
std::string describe_failure(const Plan& plan, const Outcome& outcome);

}  // namespace shardstep::sim
