// shardstep: the command that people type.

#include <CLI/CLI.hpp>

#include "common/manifest.h"
#include "common/program.h"
#include "deploy/cli/run.h"

int main(int argc, char** argv) {
  CLI::App app("Parameter-server training for PyTorch.", "shardstep");
  app.require_subcommand(1);

  shardstep::RunPlan plan;
  std::string data_dir;
  CLI::App& run = *app.add_subcommand("run", "Run servers and workers on this host");
  run.add_option("--servers", plan.servers, "How many servers to start")
      ->check(CLI::Range(size_t{1}, shardstep::limits::kServers))
      ->capture_default_str();
  run.add_option("--workers", plan.workers, "How many copies of the program to start")
      ->check(CLI::Range(1U, shardstep::limits::kWorkers))
      ->capture_default_str();
  run.add_option("--data-dir", data_dir, "Holds a folder per server (default: a temporary one)");
  run.add_option("--job", plan.job, "The job's name (default: a fresh one)");
  run.add_option("program", plan.command, "The worker program and its arguments, after --")
      ->required();
  run.positionals_at_end();

  return shardstep::run_program(app, argc, argv, [&] {
    plan.data_dir = data_dir;
    return shardstep::run_locally(plan);
  });
}
