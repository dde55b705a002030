#include "server/runtime/compute_pool.h"

#include <pthread.h>

namespace shardstep {

ComputePool::ComputePool(unsigned threads) {
  for (unsigned i = 0; i < threads; ++i) threads_.emplace_back([this] { work(); });
}

ComputePool::~ComputePool() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  wake_.notify_all();
  for (std::thread& thread : threads_) thread.join();
}

void ComputePool::submit(ChunkTask task) {
  {
    const std::lock_guard lock(mutex_);
    waiting_.push_back(std::move(task));
  }
  wake_.notify_one();
}

std::vector<ChunkTask> ComputePool::take_done() {
  wakeup_.clear();
  const std::lock_guard lock(mutex_);
  return std::exchange(done_, {});
}

void ComputePool::work() {
  pthread_setname_np(pthread_self(), "shardstep-step");
  std::unique_lock lock(mutex_);
  for (;;) {
    wake_.wait(lock, [this] { return stopping_ || !waiting_.empty(); });
    if (stopping_) return;
    ChunkTask task = std::move(waiting_.front());
    waiting_.pop_front();
    lock.unlock();
    task.run();
    lock.lock();
    done_.push_back(std::move(task));
    if (done_.size() > 1) continue;
    lock.unlock();
    wakeup_.ring();
    lock.lock();
  }
}

}  // namespace shardstep
