#pragma once

#include <condition_variable>
#include <deque>
#include <exception>
#include <functional>
#include <mutex>
#include <thread>
#include <utility>

namespace shardstep {

/// A thread that runs jobs one after another. It finishes them all before it is destroyed.
class SerialExecutor {
 public:
  SerialExecutor() : thread_([this] { work(); }) {}
  ~SerialExecutor() {
    post(nullptr);
    thread_.join();
  }

  void post(std::function<void()> job) {
    const std::lock_guard lock(mutex_);
    jobs_.push_back(std::move(job));
    changed_.notify_all();
  }

  /// Returns when every job has run and been destroyed. Throws what a job threw.
  void drain() {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [this] { return jobs_.empty(); });
    if (failure_) std::rethrow_exception(failure_);
  }

 private:
  void work() {
    std::unique_lock lock(mutex_);
    for (;;) {
      changed_.wait(lock, [this] { return !jobs_.empty(); });
      std::function<void()> job = std::move(jobs_.front());
      if (!job) return;
      lock.unlock();
      std::exception_ptr failure;
      try {
        std::exchange(job, nullptr)();
      } catch (...) {
        failure = std::current_exception();
      }
      lock.lock();
      if (!failure_) failure_ = failure;
      jobs_.pop_front();
      if (jobs_.empty()) changed_.notify_all();
    }
  }

  std::mutex mutex_;
  std::condition_variable changed_;
  /// The one that is running stays at the front.
  std::deque<std::function<void()>> jobs_;
  std::exception_ptr failure_;
  std::thread thread_;
};

}  // namespace shardstep
