#pragma once

#include <functional>
#include <map>
#include <random>

#include "common/base/clock.h"

namespace shardstep::sim {

/// Virtual time, and the one source of chance in a simulation.
class Timeline {
 public:
  explicit Timeline(uint64_t seed) : random_(seed) {}

  Time now() const { return now_; }
  void at(Time when, std::function<void()> event) {
    events_.emplace(std::max(when, now_), std::move(event));
  }
  void after(Duration delay, std::function<void()> event) { at(now_ + delay, std::move(event)); }

  /// Returns false if there is no event left. Those of one moment run in the order of their making.
  bool run_next() {
    if (events_.empty()) return false;
    const auto event = events_.extract(events_.begin());
    now_ = event.key();
    event.mapped()();
    return true;
  }
  void clear() { events_.clear(); }

  uint64_t bits() { return random_(); }
  uint64_t below(uint64_t end) { return random_() % end; }
  bool one_in(uint64_t count) { return below(count) == 0; }
  Duration up_to(Duration most) { return Duration(1 + below(most.count())); }

 private:
  std::mt19937_64 random_;
  Time now_ = Time() + std::chrono::hours(1);
  std::multimap<Time, std::function<void()>> events_;
};

}  // namespace shardstep::sim
