#pragma once

#include <deque>
#include <map>

#include "server/protocol/peer_table.h"
#include "server/protocol/status.h"

namespace shardstep {

/// Keeps what an operator may ask about one run of a job. Nothing in the run depends on it, and
/// its memory is bounded.
class RunStats {
 public:
  explicit RunStats(Time start) : start_(start), last_step_(start) {}

  void on_worker(uint32_t seat, const msg::Attach& request, Time now);
  void on_worker_gone(uint32_t seat, bool is_lost);
  void on_activity(uint32_t seat, const msg::Activity& activity, Time now);
  /// Step number `step` has been decided, or `count` from that one on have.
  void on_step(uint64_t step, bool skipped, Time now, uint64_t count = 1);
  void on_checkpoint(const CheckpointStatus& checkpoint, Time now);
  void on_checkpoint_failure() { ++totals_.checkpoint_failures; }

  /// Over the last ten seconds or so.
  double steps_per_second(Time now) const;
  uint32_t rank_of(uint32_t seat) { return workers_[seat].first.rank; }
  std::string label_of(uint32_t seat) const;
  /// All but the step's time, the state, the step, what it waits for, the checkpoint's error and
  /// the staleness.
  CoordinatorStatus status(const PeerTable& workers, bool with_timeline, Time now) const;

 private:
  int64_t microseconds(Time time) const;
  void add(const Span& span);

  Time start_;
  Time last_step_;
  uint64_t steps_ = 0;
  /// The count of steps at moments of the last few seconds, and at the last one before those.
  std::deque<std::pair<Time, uint64_t>> marks_;
  CoordinatorStatus totals_;
  /// By seat, with the time of the last heartbeat.
  std::map<uint32_t, std::pair<WorkerStatus, Time>> workers_;
  std::deque<Span> timeline_;
};

}  // namespace shardstep
