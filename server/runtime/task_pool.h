#pragma once

#include <pthread.h>

#include <condition_variable>
#include <deque>
#include <map>
#include <mutex>
#include <optional>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "common/os/posix.h"

namespace shardstep {

/// Calls each task's run() on a thread of its own, and hands it back to a thread that polls fd().
template <typename Task>
class TaskPool {
 public:
  /// It begins with `threads`, and starts more while all are busy, up to `most_threads`.
  TaskPool(const char* thread_name, size_t threads, size_t most_threads)
      : thread_name_(thread_name), most_threads_(most_threads) {
    while (threads_.size() < threads) threads_.emplace_back([this] { work(); });
  }

  /// Waits for the tasks that have begun, and drops the others.
  ~TaskPool() {
    {
      const std::lock_guard lock(mutex_);
      stopping_ = true;
    }
    wake_.notify_all();
    for (std::thread& thread : threads_) thread.join();
  }

  /// The tasks of one `lane` run one at a time, in order.
  void submit(Task task, std::optional<std::string> lane = {}) {
    std::unique_lock lock(mutex_);
    if (lane && !lanes_.try_emplace(*lane).second) return lanes_[*lane].push_back(std::move(task));
    ready_.emplace_back(std::move(task), std::move(lane));
    if (threads_.size() < std::min(ready_.size() + running_, most_threads_))
      threads_.emplace_back([this] { work(); });
    lock.unlock();
    wake_.notify_one();
  }

  int fd() const { return wakeup_.fd(); }
  std::vector<Task> take_done() {
    wakeup_.clear();
    const std::lock_guard lock(mutex_);
    return std::exchange(done_, {});
  }

 private:
  void work() {
    pthread_setname_np(pthread_self(), thread_name_);
    for (std::unique_lock lock(mutex_);;) {
      wake_.wait(lock, [this] { return stopping_ || !ready_.empty(); });
      if (stopping_) return;
      auto [task, lane] = std::move(ready_.front());
      ready_.pop_front();
      ++running_;
      lock.unlock();
      task.run();
      lock.lock();
      --running_;
      if (lane) release(*lane);
      done_.push_back(std::move(task));
      if (done_.size() > 1) continue;
      lock.unlock();
      wakeup_.ring();
      lock.lock();
    }
  }

  void release(const std::string& lane) {
    std::deque<Task>& waiting = lanes_[lane];
    if (waiting.empty()) return static_cast<void>(lanes_.erase(lane));
    ready_.emplace_back(std::move(waiting.front()), lane);
    waiting.pop_front();
  }

  const char* thread_name_;
  const size_t most_threads_;
  WakeupFd wakeup_;
  std::mutex mutex_;
  std::condition_variable wake_;
  std::deque<std::pair<Task, std::optional<std::string>>> ready_;
  size_t running_ = 0;
  /// For each lane that has a task ready or running, those behind that one.
  std::map<std::string, std::deque<Task>> lanes_;
  std::vector<Task> done_;
  bool stopping_ = false;
  std::vector<std::thread> threads_;
};

}  // namespace shardstep
