// shardstep: the command that people type.

#include <charconv>

#include <fmt/format.h>
#include <CLI/CLI.hpp>

#include "common/base/text.h"
#include "common/job/manifest.h"
#include "common/net/access.h"
#include "common/os/program.h"
#include "deploy/cli/doctor/doctor.h"
#include "deploy/cli/jobs.h"
#include "deploy/cli/keygen.h"
#include "deploy/cli/move/move.h"
#include "deploy/cli/run/run.h"
#include "deploy/cli/status/status.h"

namespace shardstep {
namespace {

/// A flag whose value the workers get in `variable`.
template <typename Value>
CLI::Option* add_setting(CLI::App& run, RunPlan& plan, const char* flag, const char* variable,
                         const char* help) {
  return run.add_option_function<Value>(
      flag,
      [&plan, variable](const Value& value) { plan.settings[variable] = fmt::to_string(value); },
      help);
}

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
  add_setting<int64_t>(run, plan, "--checkpoint-every", "SHARDSTEP_CHECKPOINT_EVERY",
                       "Steps between checkpoints")
      ->check(CLI::Range(int64_t{0}, INT64_MAX, "0 or more"));
  add_setting<unsigned>(run, plan, "--slots", "SHARDSTEP_SLOTS",
                        "Makes the job elastic, with this many gradients in a step")
      ->check(CLI::Range(1U, limits::kWorkers));
  add_setting<unsigned>(run, plan, "--replicas", "SHARDSTEP_REPLICAS",
                        "On how many servers each shard and checkpoint is kept")
      ->check(CLI::Range(size_t{1}, limits::kServers));
  add_setting<std::string>(run, plan, "--mode", "SHARDSTEP_MODE",
                           "async is Hogwild, and local is for slow links")
      ->check(CLI::IsMember({"sync", "async", "local"}));
  add_setting<int>(run, plan, "--local-steps", "SHARDSTEP_LOCAL_STEPS",
                   "For local: steps between two synchronisations of a weight");
  add_setting<double>(run, plan, "--outer-lr", "SHARDSTEP_OUTER_LR",
                      "For local: the servers' learning rate");
  add_setting<double>(run, plan, "--outer-momentum", "SHARDSTEP_OUTER_MOMENTUM",
                      "For local: their Nesterov momentum");
  add_setting<int>(run, plan, "--fragments", "SHARDSTEP_FRAGMENTS",
                   "For local: parts of the model that are synchronised in turn");
  add_setting<int>(run, plan, "--delay", "SHARDSTEP_DELAY",
                   "For local: steps before a fragment's answer is merged");
  add_setting<std::string>(
      run, plan, "--wire", "SHARDSTEP_WIRE",
      "How values travel: fp32, bf16, bf16-gradients, bf16-weights, int8 or int4");
  add_setting<std::string>(run, plan, "--step-on", "SHARDSTEP_STEP_ON", "Where the optimizer runs")
      ->check(CLI::IsMember({"servers", "workers"}));
  add_setting<std::string>(run, plan, "--host-sums", "SHARDSTEP_HOST_SUMS",
                           "Whether workers sum their gradients before they send them")
      ->check(CLI::IsMember({"auto", "on", "off"}));
  add_setting<double>(run, plan, "--ema-decay", "SHARDSTEP_EMA_DECAY",
                      "Has the servers keep a moving average of the weights");
  add_setting<double>(run, plan, "--grace", "SHARDSTEP_GRACE",
                      "Seconds for an elastic worker to deliver its slot after SIGTERM, or for a "
                      "round of local steps to wait");
  run.add_option("--max-restarts", plan.max_restarts,
                 "How often to restart each process that fails")
      ->check(CLI::Range(0, INT32_MAX, "0 or more"))
      ->capture_default_str();
  run.add_option("--shutdown-timeout", plan.shutdown_timeout,
                 "Seconds for a worker to exit after a signal [SHARDSTEP_SHUTDOWN_TIMEOUT]")
      ->transform(plain_seconds)
      ->capture_default_str();
  run.add_option("--table-memory", plan.table_memory,
                 "Each server's memory for embedding rows, as 4GiB");
  run.add_option("--http", plan.http, "HOST:PORT for the first server's status page and metrics");
  run.add_option("program", plan.command, "The worker program and its arguments, after --")
      ->required();
  run.positionals_at_end();
  return run;
}

std::optional<double> shutdown_timeout_from_environment() {
  for (const char* name : {"SHARDSTEP_SHUTDOWN_TIMEOUT", "TORCH_ELASTIC_SHUTDOWN_TIMEOUT"}) {
    const std::string text = environment(name).value_or("");
    try {
      if (!trim(text).empty()) return std::stod(plain_seconds(text));
    } catch (const CLI::ValidationError& error) {
      throw UsageError(fmt::format("{}: {}", name, error.what()));
    }
  }
  return std::nullopt;
}

/// A variable that is no number is left for the workers to refuse.
unsigned replicas_of(const RunPlan& plan) {
  constexpr const char* kVariable = "SHARDSTEP_REPLICAS";
  const auto flag = plan.settings.find(kVariable);
  const bool has_flag = flag != plan.settings.end();
  const std::string text(trim(has_flag ? flag->second : environment(kVariable).value_or("")));
  unsigned replicas = 1;
  std::from_chars(text.data(), text.data() + text.size(), replicas);
  if (replicas > plan.servers) {
    throw UsageError(
        fmt::format("{} is {}, and --servers is {}. Each copy needs a server of its own.",
                    has_flag ? "--replicas" : kVariable, replicas, plan.servers));
  }
  return std::max(replicas, 1U);
}

int run_launcher(const CLI::App& command, RunPlan plan) {
  plan.replicas = replicas_of(plan);
  if (command.count("--shutdown-timeout") == 0)
    plan.shutdown_timeout = shutdown_timeout_from_environment().value_or(plan.shutdown_timeout);
  return run_locally(std::move(plan));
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

struct SecretFiles {
  std::optional<std::string> token;
  std::optional<std::string> key;

  void add_to(CLI::App& command) {
    command.add_option("--token-file", token, "The cluster's token [SHARDSTEP_TOKEN_FILE]");
    command.add_option("--key-file", key, "A client's key [SHARDSTEP_KEY_FILE]");
  }
};

CLI::App& add_status(CLI::App& app, StatusRequest& request) {
  CLI::App& status =
      *app.add_subcommand("status", "Show what running jobs do, and what they wait for");
  status.add_option("--servers", request.servers, "host:port,host:port [SHARDSTEP_SERVERS]");
  status.add_flag("--json", request.json, "Print JSON");
  auto* watch = status.add_flag("--watch", request.watch, "Show it again and again");
  status.add_option("--interval", request.interval, "Seconds between those")->capture_default_str();
  status
      .add_option("--timeline", request.timeline, "Write the last steps to this file, for Perfetto")
      ->excludes(watch);
  return status;
}

CLI::App& add_move(CLI::App& jobs, MoveRequest& request) {
  CLI::App& move = *jobs.add_subcommand("move", "Move a job, running or idle, to other servers");
  move.add_option("--job,job", request.job, "Its name")->required();
  move.add_option("--servers", request.from,
                  "Where it is: host:port,host:port [SHARDSTEP_SERVERS]");
  move.add_option("--to", request.to, "Where it is to be. The lists may overlap")->required();
  move.add_option("--replicas", request.replicas,
                  "Copies of each shard from now on, for an idle job")
      ->check(CLI::Range(size_t{1}, limits::kServers));
  move.add_option("--keep", request.keep,
                  "Take only so many checkpoints along, for a shorter pause")
      ->check(CLI::Range(size_t{1}, size_t{limits::kCheckpointsKept}));
  return move;
}

CLI::App& add_doctor(CLI::App& app, DoctorRequest& request) {
  CLI::App& doctor = *app.add_subcommand("doctor", "Check this host and a cluster before a job");
  doctor.add_option("--servers", request.servers, "host:port,host:port [SHARDSTEP_SERVERS]");
  auto* python = doctor.add_option("--python", request.python, "The workers' interpreter")
                     ->capture_default_str();
  doctor.add_flag("--no-python", request.skips_python, "For a host that runs only servers")
      ->excludes(python);
  doctor.add_flag("--no-rate", request.skips_rate, "Do not load the links to measure their rate");
  doctor.add_flag("--json", request.json, "Print JSON");
  return doctor;
}

struct KeyRequest {
  std::string folder;
  std::optional<std::string> client;
  std::optional<std::string> token;
};

CLI::App& add_keygen(CLI::App& app, KeyRequest& request) {
  CLI::App& keygen = *app.add_subcommand("keygen", "Make a cluster's keys, or a token");
  auto* folder = keygen.add_option("folder", request.folder, "Gets server.key and client.key");
  keygen.add_option("--client", request.client, "Adds NAME.key to the keys in the folder")
      ->needs(folder);
  keygen.add_option("--token", request.token, "Writes a token to this file")->excludes(folder);
  return keygen;
}

int run_keygen(const KeyRequest& request) {
  if (request.folder.empty() && !request.token)
    throw UsageError("give a folder for the keys, or --token FILE.");
  if (request.token) {
    make_token(*request.token);
  } else if (request.client) {
    add_client_key(request.folder, *request.client);
  } else {
    make_keys(request.folder);
  }
  return 0;
}

}  // namespace
}  // namespace shardstep

int main(int argc, char** argv) {
  CLI::App app("Parameter-server training for PyTorch.", "shardstep");
  app.require_subcommand(1);
  shardstep::RunPlan plan;
  const CLI::App& run = shardstep::add_run(app, plan);
  shardstep::StatusRequest status_request;
  CLI::App& status = shardstep::add_status(app, status_request);

  shardstep::JobSource source;
  bool as_json = false;
  std::vector<std::string> names;
  CLI::App& jobs =
      *app.add_subcommand("jobs", "List, stop, move or delete jobs")->require_subcommand(1);
  CLI::App& list = shardstep::add_jobs_command(
      jobs, "list", "Show each job's step and newest checkpoint", source);
  list.add_flag("--json", as_json, "Print JSON");
  CLI::App& erase =
      shardstep::add_jobs_command(jobs, "delete", "Remove jobs and all their checkpoints", source);
  erase.add_option("--job,job", names, "Their names")->required();
  CLI::App& stop = *jobs.add_subcommand("stop", "Save running jobs, and end their runs");
  stop.add_option("--servers", source.servers, "host:port,host:port [SHARDSTEP_SERVERS]");
  stop.add_option("--job,job", names, "Their names")->required();
  shardstep::MoveRequest move_request;
  CLI::App& move = shardstep::add_move(jobs, move_request);
  bool force = false;
  erase.add_flag("--force", force,
                 "Delete a job even if some of its shards or servers are not found");

  shardstep::KeyRequest key_request;
  const CLI::App& keygen = shardstep::add_keygen(app, key_request);
  shardstep::DoctorRequest doctor_request;
  CLI::App& doctor = shardstep::add_doctor(app, doctor_request);
  shardstep::SecretFiles secrets;
  for (CLI::App* command : {&status, &list, &stop, &move, &erase, &doctor})
    secrets.add_to(*command);

  return shardstep::run_program(app, argc, argv, [&] {
    if (run.parsed()) return shardstep::run_launcher(run, plan);
    if (keygen.parsed()) return shardstep::run_keygen(key_request);
    if (source.data_dirs.empty())
      source.access = shardstep::Access::find(secrets.token, secrets.key);
    if (status.parsed()) return shardstep::show_status(status_request, source.access);
    if (doctor.parsed()) return shardstep::run_doctor(doctor_request, source.access);
    if (list.parsed()) list_jobs(source, as_json);
    if (stop.parsed()) stop_jobs(source, names);
    if (move.parsed()) move_job(move_request, source.access);
    if (erase.parsed()) delete_jobs(source, names, force);
    return 0;
  });
}
