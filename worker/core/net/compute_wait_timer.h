#pragma once

#include <deque>

#include "common/wire/message.h"

namespace shardstep {

/// Splits a worker's time into computing and waiting for the servers, for the job's status.
class ComputeWaitTimer {
 public:
  explicit ComputeWaitTimer(Time now) : since_(now) {}

  /// Begins a stretch of step number `step`, unless the worker was doing that already.
  void set(bool waiting, uint64_t step, Time now) {
    constexpr size_t kMostUntold = 2048;
    if (waiting == waiting_) return;
    (waiting_ ? waited_ : computed_) += now - since_;
    if (untold_.size() == kMostUntold) untold_.pop_front();
    untold_.push_back({since_, now, step_, waiting_});
    waiting_ = waiting;
    step_ = step;
    since_ = now;
  }

  /// The script has begun a collective, so it was not waiting for the earlier ones after all.
  /// What has been told stands.
  void was_computing() {
    if (told_ > since_) set(false, step_, told_);
    waiting_ = false;
  }

  msg::Activity tell(Time now) {
    const auto micro = [](Duration duration) {
      return std::chrono::duration_cast<std::chrono::microseconds>(duration).count();
    };
    told_ = now;
    msg::Activity activity{
        .computing_us = micro(computed_), .waiting_us = micro(waited_), .waiting = waiting_};
    (waiting_ ? activity.waiting_us : activity.computing_us) += micro(now - since_);
    for (const Stretch& past : std::exchange(untold_, {})) {
      activity.stretches.emplace_back(micro(now - past.start), micro(past.end - past.start),
                                      past.step, past.waiting);
    }
    return activity;
  }

 private:
  struct Stretch {
    Time start;
    Time end;
    uint64_t step;
    bool waiting;
  };

  bool waiting_ = true;
  uint64_t step_ = 0;
  Time since_;
  Time told_;
  Duration computed_{};
  Duration waited_{};
  std::deque<Stretch> untold_;
};

}  // namespace shardstep
