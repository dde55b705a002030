#pragma once

#include <sys/types.h>

#include <array>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "common/os/posix.h"
#include "deploy/cli/run/process_tree.h"

namespace shardstep {

using Environment = std::map<std::string, std::string>;

struct Pipe {
  Pipe();

  Descriptor read_end;
  Descriptor write_end;
};

/// A program that runs in a process group of its own, with its output read line by line.
class ChildProcess {
 public:
  /// Gets each line without its end, and the descriptor (1 or 2) that it was written to.
  using OnLine = std::function<void(int stream, std::string_view line)>;

  /// `extra` is added to this process's environment. Throws UsageError if it cannot be started.
  ChildProcess(std::string label, const std::vector<std::string>& command, const Environment& extra,
               OnLine on_line);

  const std::string& label() const { return label_; }
  pid_t pid() const { return pid_; }
  bool running() const { return running_; }
  void set_exited() { running_ = false; }

  /// To its whole group if it is still running, and to those that ask_to_stop() is waiting for.
  void signal(int signal) const;
  /// To those of find_recipients() that handle it, so that it kills none.
  void signal_if_handled(int signal) const;
  /// Sends a signal to stop in such a way that a script which handles it can finish its work.
  void ask_to_stop(int signal);
  /// Whether a process that handles that signal is still there. It may outlive a wrapper.
  bool is_stopping() const { return !stopping_.empty(); }
  /// Call it from time to time, while is_stopping().
  void check_stopping();

  /// The pipes that are still open.
  std::vector<int> fds() const;
  /// Reads what is there, without waiting.
  void read_output();
  /// Also hands on a last line that has no end.
  void finish_output();

 private:
  struct Stream {
    Descriptor pipe;
    std::string unfinished;
  };

  void hand_on_lines(int stream, bool to_the_end);

  std::string label_;
  OnLine on_line_;
  pid_t pid_ = -1;
  bool running_ = true;
  int stop_signal_ = 0;
  std::vector<ProcessInfo> stopping_;
  std::array<Stream, 2> streams_;
};

/// What a shell would report: the exit code, or 128 plus the signal.
int exit_code_of(int wait_status);

}  // namespace shardstep
