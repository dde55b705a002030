// shardstep: the command that people type.

#include <CLI/CLI.hpp>

#include "common/manifest.h"
#include "common/program.h"
#include "deploy/cli/jobs.h"
#include "deploy/cli/run.h"

namespace shardstep {
namespace {

CLI::App& add_run(CLI::App& app, RunPlan& plan) {
  CLI::App& run = *app.add_subcommand("run", "Run servers and workers on this host");
  run.add_option("--servers", plan.servers, "How many servers to start")
      ->check(CLI::Range(size_t{1}, limits::kServers))
      ->capture_default_str();
  run.add_option("--workers", plan.workers, "How many copies of the program to start")
      ->check(CLI::Range(1U, limits::kWorkers))
      ->capture_default_str();
  run.add_option_function<std::string>(
      "--data-dir", [&](const std::string& path) { plan.data_dir = path; },
      "Holds a folder per server, with its checkpoints (default: a temporary one)");
  run.add_option("--job", plan.job, "The job's name (default: a fresh one)");
  run.add_option("--checkpoint-every", plan.checkpoint_every, "Steps between checkpoints")
      ->check(CLI::Range(int64_t{0}, INT64_MAX, "0 or more"));
  run.add_option("--slots", plan.slots, "Makes the job elastic, with this many gradients in a step")
      ->check(CLI::Range(1U, limits::kWorkers));
  run.add_option("--mode", plan.mode, "async is Hogwild")->check(CLI::IsMember({"sync", "async"}));
  run.add_option("--max-restarts", plan.max_restarts,
                 "How often to restart each process that fails")
      ->check(CLI::Range(0, INT32_MAX, "0 or more"))
      ->capture_default_str();
  run.add_option("--table-memory", plan.table_memory,
                 "Each server's memory for embedding rows, as 4GiB");
  run.add_option("program", plan.command, "The worker program and its arguments, after --")
      ->required();
  run.positionals_at_end();
  return run;
}

CLI::App& add_jobs_command(CLI::App& jobs, const char* name, const char* help, JobSource& source) {
  CLI::App& command = *jobs.add_subcommand(name, help);
  auto* servers =
      command.add_option("--servers", source.servers, "host:port,host:port [SHARDSTEP_SERVERS]");
  command
      .add_option("--data-dir", source.data_dirs,
                  "A data folder or the one above them, in place of servers")
      ->allow_extra_args(false)
      ->excludes(servers);
  return command;
}

}  // namespace
}  // namespace shardstep

int main(int argc, char** argv) {
  CLI::App app("Parameter-server training for PyTorch.", "shardstep");
  app.require_subcommand(1);
  shardstep::RunPlan plan;
  const CLI::App& run = shardstep::add_run(app, plan);

  shardstep::JobSource source;
  bool as_json = false;
  std::vector<std::string> names;
  CLI::App& jobs = *app.add_subcommand("jobs", "List or delete jobs")->require_subcommand(1);
  CLI::App& list =
      shardstep::add_jobs_command(jobs, "list", "Show each job and its newest checkpoint", source);
  list.add_flag("--json", as_json, "Print JSON");
  shardstep::add_jobs_command(jobs, "delete", "Remove jobs and all their checkpoints", source)
      .add_option("--job,job", names, "Their names")
      ->required();

  return shardstep::run_program(app, argc, argv, [&] {
    if (run.parsed()) return shardstep::run_locally(plan);
    list.parsed() ? list_jobs(source, as_json) : delete_jobs(source, names);
    return 0;
  });
}
