#pragma once

#include <functional>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "worker/core/job/worker_state.h"

namespace shardstep {

/// Notices what an elastic job's script changes after step(), or between two loops. The job has it
/// as it was in step(), and the next slot would undo the change without a word.
class PostStepEditDetector {
 public:
  /// `worker` must outlive it.
  explicit PostStepEditDetector(WorkerState& worker) : worker_(worker) {}

  /// `report` and `values` are what step() has seen.
  void on_step(uint64_t step, const msg::Report& report, std::span<const TensorView> values);
  void on_loop_end();

  /// Before the next slot is asked for. Throws UsageError. If the script `has_advance`, a change
  /// in the loop's body may be one that this makes too, as a scaler's update() is, and is judged by
  /// advance().
  void check(bool has_advance);
  /// Runs the script's `hook`, which makes the state of `step`. Throws UsageError.
  void advance(uint64_t step, const std::function<void()>& hook);
  /// Says what has changed since the last loop.
  void warn();

 private:
  /// Each is a phrase that names a setting, a state or a buffer.
  using Changes = std::set<std::string>;

  msg::Report look() const { return worker_.script.full_report(worker_.groups()); }
  /// Since the last of the two calls that note how things are.
  Changes take_changes();

  WorkerState& worker_;
  std::optional<msg::Report> seen_;
  /// Set if that was in a step.
  std::optional<uint64_t> step_;
  std::vector<std::pair<size_t, TensorFingerprint>> buffers_;
  Changes doubtful_;
  /// What the script's hook is known to move, and states that never stand still, as a clock's.
  Changes excused_;
};

}  // namespace shardstep
