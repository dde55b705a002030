#pragma once

#include <filesystem>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "common/base/clock.h"
#include "deploy/cli/run/child_process.h"
#include "deploy/cli/run/job_resilience.h"

namespace shardstep {

struct RunPlan {
  unsigned servers = 1;
  unsigned workers = 1;
  /// As the workers will find it in their environment.
  unsigned replicas = 1;
  std::filesystem::path data_dir;
  std::string job;
  /// The settings that workers get, by the names of their variables.
  std::map<std::string, std::string> settings;
  std::optional<std::string> table_memory;
  std::optional<std::string> http;
  /// For each process.
  unsigned max_restarts = 0;
  /// Seconds between asking a worker to stop and killing it.
  double shutdown_timeout = 30;
  std::vector<std::string> command;

  /// Whether the flags say that the job outlives a worker.
  bool is_open() const {
    const auto mode = settings.find("SHARDSTEP_MODE");
    return settings.contains("SHARDSTEP_SLOTS") ||
           (mode != settings.end() && mode->second != "sync");
  }
};

/// Starts the servers and then the workers of one run, labels their output, restarts those that it
/// may, and stops them all when the workers are done or the run has failed.
class Supervisor {
 public:
  /// `signals` must come from take_over_signals(SIGCHLD).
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
    std::unique_ptr<ChildProcess> child;
    /// For a server. Until then a request for a checkpoint could kill it.
    bool is_listening = false;

    bool running() const { return child && child->running(); }
    bool is_active() const { return running() || (child && child->is_stopping()); }
  };

  void supervise(int lifeline);
  /// Waits for the readers of the output, though not for long once a signal has asked for the end.
  void drain_output(int lifeline);
  /// Whether its output is left in its pipes, so that it waits for a slow reader.
  bool is_held_back(const Post& post) const;
  void start(Post& post);
  void start_server(Post& post);
  void start_worker(Post& post);
  void wait_for_activity(int lifeline);
  void on_signal(int signal);
  void on_stop_signal(int signal);
  void stop_workers(int signal);
  void reap();
  void on_exit(Post& post, int status);
  /// Whether the job can go on with the servers that are running. Says so either way, if the job
  /// has replicas.
  bool goes_on_without(const ChildProcess& server) const;
  Resilience resilience() const;
  void request_checkpoint(int signal) const;
  void fail(int code);
  void advance();
  /// Of the servers, or of the workers. It includes those that are still stopping.
  std::vector<ChildProcess*> running(bool servers) const;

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
  /// When the first signal to stop came.
  std::optional<Time> interrupted_at_;
  bool has_finisher_ = false;
  bool abandoned_ = false;
  bool stopping_servers_ = false;
  /// When those still running get `next_signal_`.
  std::optional<Time> deadline_;
  int next_signal_ = SIGTERM;
  Time next_start_report_;
};

/// Writes one line of the command's own to standard error. It does not wait for a stalled reader.
void announce(std::string_view text);

}  // namespace shardstep
