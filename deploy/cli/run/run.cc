#include "deploy/cli/run/run.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <fmt/format.h>

#include "common/base/text.h"
#include "common/os/signals.h"
#include "shardstep/error.h"
#include "storage/checkpoint/reshard.h"

// No process may outlive a run, even one that is killed with SIGKILL. So a run is two processes:
// the one that the user started only passes signals on, and its child is the Supervisor. Each is a
// subreaper, and kills every descendant when the other has gone.

namespace shardstep {
namespace {

/// Leaves nothing behind when its scope ends, by return or by exception.
class ScopeExit {
 public:
  explicit ScopeExit(std::filesystem::path scratch) : scratch_(std::move(scratch)) {
    prctl(PR_SET_CHILD_SUBREAPER, 1);
  }
  ScopeExit(const ScopeExit&) = delete;
  ScopeExit& operator=(const ScopeExit&) = delete;
  ~ScopeExit() {
    kill_descendants();
    std::error_code ignored;
    if (!scratch_.empty()) remove_all(scratch_, ignored);
  }

 private:
  std::filesystem::path scratch_;
};

std::filesystem::path make_scratch_folder() {
  std::string path = environment("TMPDIR").value_or("/tmp") + "/shardstep-XXXXXX";
  if (mkdtemp(path.data()) == nullptr) {
    throw DataError(fmt::format("cannot make {}: {}. Give --data-dir.", quote(path), errno_text()));
  }
  return path;
}

int relay_signals(const SignalQueue& signals, pid_t supervisor) {
  for (;;) {
    pollfd item{signals.fd(), POLLIN};
    poll(&item, 1, -1);
    while (const auto signal = signals.take()) {
      if (*signal != SIGCHLD) kill(supervisor, *signal);
    }
    if (int status = 0; waitpid(supervisor, &status, WNOHANG) == supervisor) {
      return exit_code_of(status);
    }
  }
}

}  // namespace

int run_locally(RunPlan plan) {
  const bool is_named = !plan.job.empty();
  if (!is_named) plan.job = fmt::format("run-{:08x}", static_cast<uint32_t>(random_id()));
  std::filesystem::path scratch;
  if (plan.data_dir.empty()) {
    plan.data_dir = scratch = make_scratch_folder();
    if (plan.settings.contains("SHARDSTEP_CHECKPOINT_EVERY"))
      announce("without --data-dir the checkpoints go when this run ends");
  } else if (is_named) {
    reshard_for_run(plan.data_dir, plan.job, plan.servers, announce);
  } else {
    announce(fmt::format("to resume this run, add --job {}", plan.job));
  }

  const SignalQueue signals = take_over_signals(SIGCHLD);
  static_cast<void>(std::signal(SIGCHLD, SIG_DFL));

  Pipe lifeline;
  const pid_t supervisor = fork();
  const ScopeExit cleaner(scratch);
  if (supervisor < 0) throw UnavailableError(fmt::format("cannot fork: {}.", errno_text()));
  if (supervisor > 0) return relay_signals(signals, supervisor);

  lifeline.write_end = Descriptor();
  setpgid(0, 0);  // So that a signal to the user's whole group leaves it to clean up.
  return Supervisor(std::move(plan), signals).run(lifeline.read_end.get());
}

}  // namespace shardstep
