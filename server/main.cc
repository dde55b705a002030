// shardstep-server: holds shards of the master weights of any number of jobs, and steps them.

#include <malloc.h>
#include <sys/resource.h>

#include <spdlog/sinks/stdout_sinks.h>
#include <spdlog/spdlog.h>
#include <CLI/CLI.hpp>

#include "common/program.h"
#include "common/text.h"
#include "server/daemon.h"
#include "storage/data_dir.h"

namespace shardstep {
namespace {

struct Flags {
  std::string listen = "127.0.0.1:7100";
  std::string data_dir;
  unsigned threads = usable_cores();
  uint64_t memory = usable_memory();
  std::optional<uint64_t> table_memory;
};

void allow_many_connections() {
  if (rlimit files{}; getrlimit(RLIMIT_NOFILE, &files) == 0) {
    files.rlim_cur = files.rlim_max;
    setrlimit(RLIMIT_NOFILE, &files);
  }
}

int64_t wall_clock() {
  const auto now = std::chrono::system_clock::now().time_since_epoch();
  return std::chrono::duration_cast<std::chrono::milliseconds>(now).count();
}

int serve(const Flags& flags) {
  // Daemon trims when a job ends. Only malloc's main arena keeps a whole step's worth.
  keep_freed_memory(UINT64_MAX);
  mallopt(M_ARENA_MAX, 1);
  allow_many_connections();
  const SignalQueue signals({SIGINT, SIGTERM, SIGUSR1});
  // A file size limit is then an error of the write, as a full disk is.
  static_cast<void>(std::signal(SIGXFSZ, SIG_IGN));
  spdlog::set_default_logger(spdlog::stderr_logger_st("server"));
  spdlog::set_pattern("%Y-%m-%d %T %l: %v");

  const Address address = parse_listen_address(flags.listen);
  const DataDir data_dir(flags.data_dir);
  Daemon daemon(
      address, flags.threads,
      {.server_id = data_dir.server_id(), .first_epoch = random_id(), .memory_limit = flags.memory},
      {.data_dir = flags.data_dir,
       .table_memory = flags.table_memory.value_or(flags.memory / 4),
       .wall_clock = wall_clock});
  const std::string numeric = resolve(address.host).value_or("");
  if (!numeric.starts_with("127.") && numeric != "::1") {
    spdlog::warn("there is no access control: whoever reaches {} can read and change its jobs",
                 daemon.address().str());
  }
  // Launchers read this line to learn the port.
  fmt::print("listening on {}\n", daemon.address().str());
  if (daemon.run(signals)) return 0;
  spdlog::error("stopping with a job's last steps unsaved. Its older checkpoints are intact.");
  // A thread may be stuck in a write, and what it leaves is never taken for a checkpoint.
  std::_Exit(static_cast<int>(ExitCode::kRunAgain));
}

}  // namespace
}  // namespace shardstep

int main(int argc, char** argv) {
  shardstep::Flags flags;
  CLI::App app(
      "Holds and steps the master weights of Shardstep jobs, which it learns from workers.",
      "shardstep-server");
  app.add_option("--listen", flags.listen, "HOST:PORT. Port 0 picks a free one; host * is all IPv4")
      ->capture_default_str();
  app.add_option("--data-dir", flags.data_dir, "This server's own folder, made if missing")
      ->required();
  app.add_option("--threads", flags.threads, "Threads that run the optimizer")
      ->check(CLI::Range(1, 1024))
      ->capture_default_str();
  app.add_option("--memory", flags.memory, "What all jobs may reserve, as 16GiB (default: all)")
      ->transform(CLI::AsSizeValue(false));
  app.add_option(
         "--table-memory", flags.table_memory,
         "For each job's embedding rows; the rest go to disk (default: a quarter of --memory)")
      ->transform(CLI::AsSizeValue(false));
  return shardstep::run_program(app, argc, argv, [&] { return shardstep::serve(flags); });
}
