#pragma once

#include <map>
#include <optional>

#include "common/wire/message.h"
#include "server/protocol/status.h"

namespace shardstep {

/// Works out where a job's time has gone of late, and which setting would help. Nothing in the run
/// depends on it.
class StepTimeMeter {
 public:
  void on_activity(uint32_t seat, uint32_t rank, std::string label, const msg::Activity& activity,
                   Time now);
  void on_worker_gone(uint32_t seat) { workers_.erase(seat); }
  void on_shard_busy(uint32_t shard, int64_t busy_us, Time now);
  /// The workers have waited for one another for `seconds` in all, and last for `last`, if known.
  void on_wait_for_others(double seconds, std::optional<uint32_t> last, Time now);
  /// A round has waited so long for a checkpoint.
  void on_held_back(double seconds, Time now) { held_back_.add(seconds, now); }
  void on_clip(bool binds) { clipped_in_a_row_ = binds ? clipped_in_a_row_ + 1 : 0; }

  /// `links` is how many gradients cross the network in a step. Nothing until there is a measure.
  std::optional<StepTime> measure(const JobSpec& spec, size_t links, double steps_per_second,
                                  Time now) const;

 private:
  /// A sum of seconds in which the older count for less.
  class Recent {
   public:
    void add(double seconds, Time now);
    double at(Time now) const;

   private:
    double value_ = 0;
    Time time_;
  };

  /// The share of time that a growing count of microseconds has taken.
  class Share {
   public:
    void update(int64_t count_us, Time now);
    double value(Time now) const { return span(now) > 0 ? counted_.at(now) / span(now) : 0; }
    double span(Time now) const { return passed_.at(now); }

   private:
    std::optional<std::pair<int64_t, Time>> last_;
    Recent counted_;
    Recent passed_;
  };

  struct Worker {
    uint32_t rank = 0;
    std::string label;
    Share computing;
    /// How long the others have waited for it.
    Recent awaited;
  };

  void advise(const JobSpec& spec, size_t links, StepTime& time) const;

  std::map<uint32_t, Worker> workers_;
  std::map<uint32_t, Share> shards_;
  Recent waits_for_others_;
  Recent held_back_;
  uint64_t clipped_in_a_row_ = 0;
};

}  // namespace shardstep
