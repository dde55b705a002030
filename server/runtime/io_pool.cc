#include "server/runtime/io_pool.h"

#include <pthread.h>

namespace shardstep {
namespace {

constexpr size_t kMostThreads = 64;

}  // namespace

IoPool::~IoPool() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  wake_.notify_all();
  for (std::thread& thread : threads_) thread.join();
}

void IoPool::submit(IoTask io_task) {
  {
    const std::lock_guard lock(mutex_);
    const auto [lane, is_new] = lanes_.try_emplace(io_task.lane);
    lane->second.push_back(std::move(io_task));
    if (!is_new) return;
    unserved_.push_back(lane->first);
    if (threads_.size() < std::min(lanes_.size(), kMostThreads)) {
      threads_.emplace_back([this] { work(); });
    }
  }
  wake_.notify_one();
}

std::vector<IoTask> IoPool::take_done() {
  wakeup_.clear();
  const std::lock_guard lock(mutex_);
  return std::exchange(done_, {});
}

void IoPool::work() {
  pthread_setname_np(pthread_self(), "shardstep-disk");
  std::unique_lock lock(mutex_);
  for (;;) {
    wake_.wait(lock, [this] { return stopping_ || !unserved_.empty(); });
    if (stopping_) return;
    const auto lane = lanes_.find(unserved_.front());
    unserved_.pop_front();
    while (!lane->second.empty() && !stopping_) {
      IoTask io_task = std::move(lane->second.front());
      lane->second.pop_front();
      lock.unlock();
      io_task.run();
      lock.lock();
      done_.push_back(std::move(io_task));
      wakeup_.ring();
    }
    lanes_.erase(lane);
  }
}

}  // namespace shardstep
