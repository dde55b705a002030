#include "server/runtime/errand_pool.h"

#include <pthread.h>

namespace shardstep {
namespace {

constexpr size_t kMostThreads = 64;

}  // namespace

ErrandPool::~ErrandPool() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  wake_.notify_all();
  for (std::thread& thread : threads_) thread.join();
}

void ErrandPool::submit(Errand errand) {
  {
    const std::lock_guard lock(mutex_);
    const auto [lane, is_new] = lanes_.try_emplace(errand.lane);
    lane->second.push_back(std::move(errand));
    if (!is_new) return;
    unserved_.push_back(lane->first);
    if (threads_.size() < std::min(lanes_.size(), kMostThreads)) {
      threads_.emplace_back([this] { work(); });
    }
  }
  wake_.notify_one();
}

std::vector<Errand> ErrandPool::take_done() {
  doorbell_.clear();
  const std::lock_guard lock(mutex_);
  return std::exchange(done_, {});
}

void ErrandPool::work() {
  pthread_setname_np(pthread_self(), "shardstep-disk");
  std::unique_lock lock(mutex_);
  for (;;) {
    wake_.wait(lock, [this] { return stopping_ || !unserved_.empty(); });
    if (stopping_) return;
    const auto lane = lanes_.find(unserved_.front());
    unserved_.pop_front();
    while (!lane->second.empty() && !stopping_) {
      Errand errand = std::move(lane->second.front());
      lane->second.pop_front();
      lock.unlock();
      errand.run();
      lock.lock();
      done_.push_back(std::move(errand));
      doorbell_.ring();
    }
    lanes_.erase(lane);
  }
}

}  // namespace shardstep
