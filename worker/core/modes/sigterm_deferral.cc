#include "worker/core/modes/sigterm_deferral.h"

#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cmath>
#include <csignal>
#include <ctime>
#include <mutex>
#include <string_view>

namespace shardstep {
namespace {

/// What the deferrals of a process share. A forked child has a copy, and is not its `owner`.
struct Deferrals {
  std::mutex mutex;
  int count = 0;
  std::atomic<pid_t> owner = 0;
  std::atomic<bool> is_pending = false;
  timer_t timer{};
  itimerspec grace{};
};

Deferrals deferrals;  // NOLINT(cppcoreguidelines-avoid-non-const-global-variables): for on_sigterm.

void on_sigterm(int /*number*/, siginfo_t* info, void* /*context*/) {
  if (deferrals.owner != getpid()) SigtermDeferral::die();
  if (info->si_code == SI_TIMER) {
    constexpr std::string_view kText =
        "shardstep: this worker's slot was not done within its grace after SIGTERM, and another "
        "will repeat it. SHARDSTEP_GRACE gives it longer.\n";
    [[maybe_unused]] const ssize_t written = write(STDERR_FILENO, kText.data(), kText.size());
    SigtermDeferral::die();
  }
  // Wrappers that pass the signal on make it come more than once.
  if (!deferrals.is_pending.exchange(true))
    timer_settime(deferrals.timer, 0, &deferrals.grace, nullptr);
}

struct sigaction current_action() {
  struct sigaction action {};
  sigaction(SIGTERM, nullptr, &action);
  return action;
}

bool install_handler(double grace_seconds) {
  const struct sigaction before = current_action();
  if (before.sa_handler != SIG_DFL && before.sa_sigaction != on_sigterm) return false;
  sigevent expiry{.sigev_signo = SIGTERM, .sigev_notify = SIGEV_SIGNAL};
  if (timer_create(CLOCK_MONOTONIC, &expiry, &deferrals.timer) != 0) return false;
  const int64_t nanoseconds = std::max<int64_t>(std::llround(grace_seconds * 1e9), 1);
  deferrals.grace.it_value = {nanoseconds / 1'000'000'000, nanoseconds % 1'000'000'000};
  deferrals.is_pending = false;
  deferrals.owner = getpid();
  struct sigaction action {};
  action.sa_sigaction = on_sigterm;
  action.sa_flags = SA_SIGINFO | SA_RESTART | SA_NODEFER;
  sigaction(SIGTERM, &action, nullptr);
  return true;
}

}  // namespace

SigtermDeferral::SigtermDeferral(double grace_seconds) {
  const std::lock_guard lock(deferrals.mutex);
  if (deferrals.owner != getpid()) deferrals.count = 0;
  if (grace_seconds <= 0 || (deferrals.count == 0 && !install_handler(grace_seconds))) return;
  ++deferrals.count;
  process_ = getpid();
}

SigtermDeferral::~SigtermDeferral() {
  if (process_ != getpid()) return;
  const std::lock_guard lock(deferrals.mutex);
  if (--deferrals.count > 0) return;
  if (current_action().sa_sigaction == on_sigterm) static_cast<void>(std::signal(SIGTERM, SIG_DFL));
  if (deferrals.is_pending) die();
  timer_delete(deferrals.timer);
}

bool SigtermDeferral::is_pending() { return deferrals.is_pending; }

void SigtermDeferral::die() {
  static_cast<void>(std::signal(SIGTERM, SIG_DFL));
  static_cast<void>(std::raise(SIGTERM));
  _exit(128 + SIGTERM);  // Process 1 of a container outlives that.
}

}  // namespace shardstep
