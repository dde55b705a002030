// shardstep-server: holds shards of the master weights of any number of jobs, and steps them.

#include <malloc.h>
#include <unistd.h>

#include <spdlog/spdlog.h>
#include <CLI/CLI.hpp>

#include "common/net/host_lookup.h"
#include "common/os/output_queue.h"
#include "common/os/program.h"
#include "common/os/signals.h"
#include "server/monitoring/http_server.h"
#include "server/runtime/connection_budget.h"
#include "server/runtime/event_loop.h"
#include "server/runtime/flags.h"
#include "storage/files/data_dir.h"

namespace shardstep {
namespace {

/// How long the exit waits for whoever reads the log.
constexpr std::chrono::seconds kTimeToFlush(2);

int64_t wall_clock() {
  const auto now = std::chrono::system_clock::now().time_since_epoch();
  return std::chrono::duration_cast<std::chrono::milliseconds>(now).count();
}

void check_exposure(const Address& address, bool is_guarded, bool insecure) {
  if (is_guarded) return;
  const auto numeric = resolve(address.host);
  if (!numeric) {  // It may resolve a moment later, and to any address.
    throw UnavailableError(
        fmt::format("cannot listen on {}: the host name does not resolve.", address.str()));
  }
  if (is_loopback(*numeric)) return;
  if (!insecure) {
    throw UsageError(
        fmt::format("{} is open to other hosts, and there is no access control. Give --token-file "
                    "or --key-file, "
                    "which `shardstep keygen` makes, or else --insecure.",
                    address.str()));
  }
  spdlog::warn("there is no access control: {} serves whoever reaches it", address.str());
}

std::optional<HttpServer::Options> http_options(const ServerFlags& flags, const Access& access) {
  if (!flags.http) return std::nullopt;
  HttpServer::Options options{parse_listen_address(*flags.http),
                              find_token(flags.http_token_file, "SHARDSTEP_HTTP_TOKEN")};
  if (!options.token) options.token = access.token;
  options.locked = access.key && !options.token;
  check_exposure(options.address, options.token || options.locked, flags.insecure);
  return options;
}

int serve(const ServerFlags& flags) {
  // EventLoop trims when a job ends. Only malloc's main arena keeps a whole step's worth.
  keep_freed_memory(UINT64_MAX);
  mallopt(M_ARENA_MAX, 1);
  raise_open_file_limit();
  const SignalQueue signals = take_over_signals();
  for (const std::string& warning : flags.warnings) spdlog::warn("{}", warning);

  const Address address = parse_listen_address(flags.listen);
  const Access access = Access::find(flags.token_file, flags.key_file);
  check_exposure(address, access.token || access.key, flags.insecure);
  const auto for_http = http_options(flags, access);
  const DataDir data_dir(flags.data_dir);
  EventLoop event_loop(
      {.address = address,
       .access = access,
       .threads = flags.threads,
       .connection_limit = flags.max_connections,
       .shared_memory = flags.shared_memory.value_or(flags.memory),
       .time_to_save = std::chrono::duration_cast<Duration>(
           std::chrono::duration<double>(flags.shutdown_timeout)),
       .node = {.server_id = data_dir.server_id(),
                .first_epoch = random_id(),
                .memory_limit = flags.memory,
                .table_memory = flags.table_memory,
                .job_limit = flags.max_jobs}},
      {.data_dir = flags.data_dir,
       .wall_clock = wall_clock,
       .records = read_records(flags.data_dir, nullptr,
                               [](const std::string& text) { spdlog::warn("{}", text); })});
  // Launchers read these lines to learn the ports.
  OutputQueue& output = OutputQueue::of(STDOUT_FILENO);
  std::optional<HttpServer> http;
  if (for_http) {
    http.emplace(*for_http,
                 [&](bool with_timeline) { return event_loop.ask_status(with_timeline); });
    output.write(fmt::format("http on {}\n", http->address().str()));
  }
  output.write(fmt::format("listening on {}\n", event_loop.address().str()));
  notify_service_manager("READY=1");
  if (event_loop.run(signals)) return 0;
  spdlog::error("stopping with a job's last steps unsaved. Its older checkpoints are intact.");
  flush_output(Clock::now() + kTimeToFlush);
  // A thread may be stuck in a write, and what it leaves is never taken for a checkpoint.
  std::_Exit(static_cast<int>(ExitCode::kRunAgain));
}

int serve_with_log(const ServerFlags& flags) {
  const bool as_json = flags.log_format == "json";
  start_log(as_json, flags.log_level);
  const auto report = [&](const char* text, ExitCode code) {
    if (as_json) {
      spdlog::error("{}", text);
    } else {
      OutputQueue::of(STDERR_FILENO).write(fmt::format("shardstep-server: error: {}\n", text));
    }
    return static_cast<int>(code);
  };
  int code = 0;
  try {
    code = serve(flags);
  } catch (const Error& error) {
    code = report(error.what(), error.code());
  } catch (const std::exception& error) {
    code = report(error.what(), ExitCode::kInternal);
  }
  flush_output(Clock::now() + kTimeToFlush);
  return code;
}

}  // namespace
}  // namespace shardstep

int main(int argc, char** argv) {
  shardstep::ServerFlags flags;
  CLI::App app(
      "Holds and steps the master weights of Shardstep jobs, which it learns from workers.",
      "shardstep-server");
  flags.add_to(app);
  return shardstep::run_program(app, argc, argv, [&] { return shardstep::serve_with_log(flags); });
}
