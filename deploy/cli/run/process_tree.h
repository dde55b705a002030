#pragma once

#include <sys/types.h>

#include <cstdint>
#include <optional>
#include <vector>

namespace shardstep {

/// A process, as /proc showed it at one moment.
struct ProcessInfo {
  pid_t pid = 0;
  pid_t parent = 0;
  pid_t group = 0;
  bool has_exited = false;
  /// With the pid, it names one process for good.
  uint64_t start_time = 0;
  /// The signals that it catches, or blocks so as to wait for them. Bit 0 is signal 1.
  uint64_t handled = 0;

  static std::optional<ProcessInfo> read(pid_t pid);

  bool handles(int signal) const {
    return (handled >> static_cast<unsigned>(signal - 1) & 1U) != 0;
  }
  /// These three look at the process as it is now.
  bool is_alive() const;
  bool is_shell() const;
  bool reads_a_pipe() const;
};

/// Includes those that have exited and not been waited for.
std::vector<ProcessInfo> list_processes();

/// The processes of a worker that `signal` is meant for: its script, and any wrapper around that.
/// Left out are the children of a program that handles the signal, such as a DataLoader's workers,
/// since that program still needs them. A shell's children are never left out, since a shell does
/// not pass signals on.
///
/// The worker is the process group `group` with its descendants. This process must be their
/// subreaper.
std::vector<ProcessInfo> find_recipients(pid_t group, int signal);

/// Kills every descendant of this process, which must be a subreaper, and waits for them.
void kill_descendants();

}  // namespace shardstep
