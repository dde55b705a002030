#pragma once

#include <sys/types.h>

#include <array>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "common/posix.h"

namespace shardstep {

using Environment = std::map<std::string, std::string>;

struct Pipe {
  Pipe();

  Descriptor read_end;
  Descriptor write_end;
};

/// A program that runs in a process group of its own, with its output read line by line.
class Child {
 public:
  /// Gets each line without its end, and the descriptor (1 or 2) that it was written to.
  using OnLine = std::function<void(int stream, std::string_view line)>;

  /// `extra` is added to this process's environment. Throws UsageError if it cannot be started.
  Child(std::string label, const std::vector<std::string>& command, const Environment& extra,
        OnLine on_line);

  const std::string& label() const { return label_; }
  pid_t pid() const { return pid_; }
  bool running() const { return running_; }
  void set_exited() { running_ = false; }

  /// To its whole group, if it is still running.
  void signal(int signal) const;
  /// Only to the program itself, and only if it has a handler for the signal.
  void signal_if_handled(int signal) const;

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
  std::array<Stream, 2> streams_;
};

/// Kills every descendant of this process, which must be a subreaper, and waits for them.
void kill_descendants();

/// What a shell would report: the exit code, or 128 plus the signal.
int exit_code_of(int wait_status);

}  // namespace shardstep
