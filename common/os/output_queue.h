#pragma once

#include <condition_variable>
#include <functional>
#include <mutex>
#include <string>
#include <string_view>

#include "common/base/clock.h"

namespace shardstep {

/// Standard output or error, written by a thread of its own, so that a reader that stalls or goes
/// away neither blocks nor kills the process. Any thread may call it.
///
/// Up to 16 MiB wait for the reader. Further lines are dropped, and a note in their place says how
/// many. What still waits when the process exits is lost, so call flush() first.
class OutputQueue {
 public:
  /// For STDOUT_FILENO or STDERR_FILENO. If both lead to one file they share a queue, which keeps
  /// their lines in order. It is never destroyed, and a forked child gets empty ones.
  static OutputQueue& of(int stream);

  /// `lines` must end with a line end.
  void write(std::string_view lines);
  /// Returns whether everything was written by `deadline`.
  bool flush(Time deadline);
  /// Waits for a reader that keeps up, and gives up once it has taken nothing for `patience`.
  void flush_unless_stalled(Duration patience);
  /// True while the queue is half full and its reader is slow but has not stalled. A producer that
  /// pauses meanwhile loses nothing.
  bool is_congested();

  /// Turns the text of the note on dropped lines into a line. It must not call this queue.
  using NoteFormat = std::function<std::string(const std::string& text)>;
  void set_note_format(NoteFormat format);

 private:
  explicit OutputQueue(int stream) : stream_(stream) {}
  void run();

  const int stream_;
  std::mutex mutex_;
  std::condition_variable has_work_;
  std::condition_variable drained_;
  bool has_thread_ = false;
  std::string waiting_;
  /// `waiting_`, and what the thread has taken from it and not yet written.
  size_t unwritten_ = 0;
  uint64_t dropped_lines_ = 0;
  Time last_progress_;
  NoteFormat note_format_ = [](const std::string& text) { return "shardstep: " + text + "\n"; };
};

/// Flushes the queues of both streams.
bool flush_output(Time deadline);

}  // namespace shardstep
