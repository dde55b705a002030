#pragma once

#include <array>
#include <functional>

#include "common/os/posix.h"

// What the server and the launcher do about signals. docs/reference/commands.md has the table.

namespace shardstep {

/// With these ignored, a write to a closed pipe or past a file size limit is an error of that
/// write, and a background process may write to its terminal.
inline constexpr std::array<int, 3> kIgnoredSignals = {SIGPIPE, SIGXFSZ, SIGTTOU};

/// Ignores those, and queues `extra` and every signal by which a terminal or a scheduler warns or
/// ends a program. A SIGHUP that is ignored, as under nohup, stays so. Call it before any thread
/// starts that does not block signals.
SignalQueue take_over_signals(int extra = SIGTERM);

/// Whether a signal from that queue asks only for a checkpoint. The others ask to save and stop.
constexpr bool asks_for_checkpoint(int signal) { return signal == SIGUSR1 || signal == SIGUSR2; }

/// "SIGTERM".
std::string signal_name(int signal);

/// Runs `work` on a thread that takes no signal, and that nothing waits for, not even the exit.
/// Throws UnavailableError.
void start_background_thread(const char* name, std::function<void()> work);

}  // namespace shardstep
