#pragma once

#include <condition_variable>
#include <deque>
#include <map>
#include <mutex>
#include <thread>
#include <vector>

#include "common/os/posix.h"
#include "server/protocol/io_task.h"

namespace shardstep {

/// Runs IoTasks, and hands them back to a thread that polls fd(). It has a thread for each busy
/// lane, so one job's slow disk work never holds up another's.
class IoPool {
 public:
  IoPool() = default;
  /// Waits for the I/O tasks that have begun, and drops the others.
  ~IoPool();

  void submit(IoTask io_task);
  int fd() const { return wakeup_.fd(); }
  std::vector<IoTask> take_done();

 private:
  void work();

  WakeupFd wakeup_;
  std::mutex mutex_;
  std::condition_variable wake_;
  /// A lane is here for as long as one of its I/O tasks waits or runs.
  std::map<std::string, std::deque<IoTask>> lanes_;
  /// The lanes that no thread has taken yet.
  std::deque<std::string> unserved_;
  std::vector<IoTask> done_;
  bool stopping_ = false;
  std::vector<std::thread> threads_;
};

}  // namespace shardstep
