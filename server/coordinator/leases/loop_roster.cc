#include "server/coordinator/leases/loop_roster.h"

namespace shardstep {

std::optional<std::string> LoopRoster::admit(uint32_t worker, const WorkerLoop& loop,
                                             const Progress& job) {
  // A worker that leaves a running loader for another does so on purpose, and the rest will follow.
  const auto own = loops_.find(worker);
  const bool is_newcomer = own == loops_.end() || !own->second.is_running(job);
  if (is_newcomer && !loop.batching.empty() && loop.is_running(job)) {
    const WorkerLoop* other = nullptr;
    for (const auto& [seat, each] : loops_) {
      if (!each.is_running(job) || each.batching.empty()) continue;
      other = &each;
      if (each.batching == loop.batching) break;
    }
    if (other == nullptr && lost_loop_ && lost_loop_->is_running(job)) other = &*lost_loop_;
    if (other != nullptr && !other->batching.empty() && other->batching != loop.batching)
      return other->batching;
  }
  loops_[worker] = loop;
  lost_loop_.reset();
  return std::nullopt;
}

void LoopRoster::forget(uint32_t worker, bool is_lost) {
  if (auto loop = loops_.extract(worker); loop && is_lost) lost_loop_ = std::move(loop.mapped());
}

}  // namespace shardstep
