#pragma once

#include <algorithm>
#include <map>

#include "common/job/manifest.h"

namespace shardstep {

/// How many slots of an elastic step may be out, from the first that has not been folded. Shards
/// hold a gradient for each, so it is only as many as keep the workers busy.
class SlotWindow {
 public:
  /// `most` is what the shards have memory for.
  SlotWindow(const JobSpec& spec, uint32_t most)
      : most_(most),
        least_(kNotWorthSaving * spec.addresses.size() /
               std::max<uint64_t>(chunked_bytes(spec), 1)) {}

  void on_slot(uint32_t worker, double seconds) {
    double& mean = paces_.try_emplace(worker, seconds).first->second;
    mean += (seconds - mean) / 4;
  }
  void forget(uint32_t worker) { paces_.erase(worker); }
  /// In seconds for a slot, or 0 if the worker has had none.
  double pace(uint32_t worker) const { return paces_.contains(worker) ? paces_.at(worker) : 0; }

  /// Makes room for the further slots that fast workers finish while the slowest has one.
  void adapt() {
    double slowest = 0;
    for (const auto& [worker, pace] : paces_) slowest = std::max(slowest, pace);
    ahead_ = 0;
    for (const auto& [worker, pace] : paces_) {
      const double turns = std::min<double>(slowest / std::max(pace, 1e-6), most_);
      ahead_ += static_cast<uint64_t>(std::max(turns - kJitter, 0.0));
    }
  }

  uint64_t size(size_t workers) const {
    return std::min<uint64_t>(most_, std::max(least_, workers + ahead_));
  }

 private:
  /// Bytes of a shard.
  static constexpr uint64_t kNotWorthSaving = uint64_t{64} << 20U;
  /// A worker must be faster by this much of a slot to get one more.
  static constexpr double kJitter = 0.7;

  uint32_t most_;
  uint64_t least_;
  uint64_t ahead_ = 0;
  /// By seat: the seconds that its slots have taken of late.
  std::map<uint32_t, double> paces_;
};

}  // namespace shardstep
