#pragma once

#include <deque>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "common/clock.h"
#include "deploy/cli/child.h"

namespace shardstep {

struct RunPlan {
  unsigned servers = 1;
  unsigned workers = 1;
  std::filesystem::path data_dir;
  std::string job;
  std::optional<int64_t> checkpoint_every;
  std::vector<std::string> command;
};

/// Starts the servers and then the workers of one run, labels their output, and stops them all
/// when the workers are done or anything fails.
class Supervisor {
 public:
  /// `signals` must deliver SIGCHLD. SIGUSR1 goes to the servers, which save, and to the workers
  /// that handle it. Other signals go to the workers.
  Supervisor(RunPlan plan, const SignalQueue& signals)
      : plan_(std::move(plan)), signals_(signals) {}

  /// Returns the first failure's exit code, or 0. It returns at once, with children still
  /// running, if `lifeline` becomes readable.
  int run(int lifeline);

 private:
  void start_servers();
  void start_workers();
  void wait_for_activity(int lifeline);
  void on_signal(int signal);
  void reap();
  void on_exit(Child& child, bool is_server, int status);
  void fail(int code, Duration grace);
  void advance();
  std::vector<Child*> children();

  RunPlan plan_;
  const SignalQueue& signals_;
  std::deque<Child> servers_;
  std::deque<Child> workers_;
  /// Empty until that server is listening.
  std::vector<std::string> addresses_;

  std::optional<int> failure_;
  bool abandoned_ = false;
  bool stopping_servers_ = false;
  /// When those still running get `next_signal_`.
  std::optional<Time> deadline_;
  int next_signal_ = SIGTERM;
  Time next_start_report_;
};

/// Writes one line of the command's own to standard error.
void announce(std::string_view text);

}  // namespace shardstep
