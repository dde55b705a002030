#pragma once

#include <condition_variable>
#include <deque>
#include <mutex>
#include <thread>
#include <vector>

#include "common/os/posix.h"
#include "server/optim/chunk_task.h"

namespace shardstep {

/// Runs ChunkTasks on threads of its own, and hands them back to a thread that polls fd().
class ComputePool {
 public:
  explicit ComputePool(unsigned threads);
  /// Drops the tasks that have not begun.
  ~ComputePool();

  void submit(ChunkTask task);
  int fd() const { return wakeup_.fd(); }
  std::vector<ChunkTask> take_done();

 private:
  void work();

  WakeupFd wakeup_;
  std::mutex mutex_;
  std::condition_variable wake_;
  std::deque<ChunkTask> waiting_;
  std::vector<ChunkTask> done_;
  bool stopping_ = false;
  std::vector<std::thread> threads_;
};

}  // namespace shardstep
