#pragma once

#include <filesystem>
#include <memory>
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
  std::optional<unsigned> slots;
  std::optional<std::string> mode;
  std::optional<std::string> table_memory;
  std::optional<std::string> http;
  /// For each process.
  unsigned max_restarts = 0;
  std::vector<std::string> command;

  /// Whether the job outlives a worker.
  bool is_open() const { return slots || mode == "async"; }
};

/// Starts the servers and then the workers of one run, labels their output, restarts those that it
/// may, and stops them all when the workers are done or the run has failed.
class Supervisor {
 public:
  /// `signals` must deliver SIGCHLD. SIGUSR1 goes to the servers, which save, and to the workers
  /// that handle it. Other signals go to the workers.
  Supervisor(RunPlan plan, const SignalQueue& signals);

  /// Returns the first failure's exit code, or 0. It returns at once, with children still
  /// running, if `lifeline` becomes readable.
  int run(int lifeline);

 private:
  /// A server's or a worker's place, and the process that has it now.
  struct Post {
    bool is_server = false;
    unsigned number = 0;
    unsigned restarts = 0;
    std::unique_ptr<Child> child;

    bool running() const { return child && child->running(); }
  };

  void start(Post& post);
  void start_server(Post& post);
  void start_worker(Post& post);
  void wait_for_activity(int lifeline);
  void on_signal(int signal);
  void reap();
  void on_exit(Post& post, int status);
  void fail(int code, Duration grace);
  void advance();
  /// Of the servers, or of the workers.
  std::vector<Child*> running(bool servers) const;

  RunPlan plan_;
  const SignalQueue& signals_;
  /// The servers come first.
  std::vector<Post> posts_;
  /// Empty until that server is listening.
  std::vector<std::string> addresses_;
  /// 0 until the workers have been started.
  uint16_t master_port_ = 0;

  std::optional<int> failure_;
  /// Of a worker that an open job went on without. It counts if no other finishes.
  std::optional<int> casualty_;
  bool has_finisher_ = false;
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
