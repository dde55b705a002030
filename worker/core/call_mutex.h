#pragma once

#include <atomic>
#include <mutex>
#include <thread>

#include "shardstep/error.h"

namespace shardstep {

/// A mutex that throws where a plain one would deadlock with itself. Python runs signal handlers
/// in the middle of a wait, and a handler may call the optimizer that is waiting.
class CallMutex {
 public:
  void lock() {
    if (is_mine()) {
      throw UsageError(
          "the optimizer was called from a signal handler, in the middle of another call. Set a "
          "flag in the handler, and act on it in the training loop.");
    }
    mutex_.lock();
    holder_ = std::this_thread::get_id();
  }

  bool try_lock() {
    if (is_mine() || !mutex_.try_lock()) return false;
    holder_ = std::this_thread::get_id();
    return true;
  }

  void unlock() {
    holder_ = std::thread::id();
    mutex_.unlock();
  }

 private:
  bool is_mine() const { return holder_ == std::this_thread::get_id(); }

  std::mutex mutex_;
  std::atomic<std::thread::id> holder_;
};

}  // namespace shardstep
