// simulate: runs many seeds of the simulation, or replays one.

#include <fmt/format.h>
#include <CLI/CLI.hpp>

#include "common/os/program.h"
#include "tests/sim/world.h"

int main(int argc, char** argv) {
  namespace sim = shardstep::sim;
  uint64_t first = 0;
  uint64_t count = 100'000;
  int bug = 0;
  bool verbose = false;
  CLI::App app("Trains small jobs under faults and virtual time, one for each seed.", "simulate");
  app.add_option("--first", first, "The first seed")->capture_default_str();
  app.add_option("--count", count, "How many seeds")->capture_default_str();
  app.add_option("--bug", bug, "The number of a bug to plant")->check(CLI::Range(0, 9));
  app.add_flag("--verbose", verbose, "Print the faults, and what every process says");

  return shardstep::run_program(app, argc, argv, [&] {
    // Workers write their warnings there.
    if (!verbose && std::freopen("/dev/null", "w", stderr) == nullptr) return 1;
    sim::Outcome total;
    uint64_t failures = 0;
    for (uint64_t seed = first; seed < first + count; ++seed) {
      sim::Plan plan = sim::plan_for(seed, static_cast<sim::Bug>(bug));
      plan.verbose = verbose;
      const sim::Outcome outcome = simulate(plan);
      total.events += outcome.events;
      total.faults += outcome.faults;
      total.failed_reads += outcome.failed_reads;
      if (outcome.violation.empty()) continue;
      ++failures;
      fmt::print("{}\n", describe_failure(plan, outcome));
    }
    fmt::print("{} of {} seeds failed, in {} events with {} faults and {} failed reads\n", failures,
               count, total.events, total.faults, total.failed_reads);
    return failures == 0 ? 0 : 1;
  });
}
