#pragma once

#include <atomic>
#include <set>
#include <string>

#include "common/job/metrics.h"
#include "shardstep/slots.h"
#include "worker/core/job/data_order.h"
#include "worker/core/job/script_state.h"
#include "worker/core/settings/settings.h"

namespace shardstep {

/// What elastic and fixed jobs share of slots() and loader(): where the loop ends, which examples
/// a slot takes, which epoch it is, and what is to follow a step.
class LoopTracker {
 public:
  /// The arguments must outlive it.
  LoopTracker(const Settings& settings, const JobSpec& spec, const std::atomic<int64_t>& steps,
              ScriptState& script)
      : settings_(settings), spec_(spec), steps_(steps), script_(script) {}

  /// Returns the step at which the loop ends, at the latest. Throws UsageError.
  int64_t begin(LoopPlan plan);
  /// The loop has run to its end.
  void finish();
  /// Whether the job's last step was the loop's last.
  bool has_just_ended() const {
    return steps_ == loop_.until || (epochs_ == loop_.until_epoch && ends_epoch_);
  }
  bool is_running() const { return steps_ < loop_.until && epochs_ < loop_.until_epoch; }
  const LoopPlan& plan() const { return loop_.plan; }
  /// As in Request. The workers of a job must agree on it.
  std::string batching() const;
  /// All but the result and `load_us`.
  msg::Request request() const;

  /// Throws UsageError if the examples do not fill a step.
  std::vector<int64_t> batch_indices(int64_t examples, int64_t batch_size, bool shuffle, Slot slot);
  /// Warns if the job's steps so far had other batches, going by its `progress`.
  void compare_batching(const Progress& progress);

  /// Takes up the job's count of epochs.
  void restore(const Progress& progress);
  int64_t epoch() const;
  bool epoch_ended() const;
  /// A stream says that the step in hand is its pass's last.
  void end_epoch_with(int64_t step) { last_of_stream_ = step; }
  /// Fills in what the step in hand ends, and what is to follow it.
  void describe_step(msg::Commit& commit) const;
  /// For a fixed job, which has no lease to restore() from.
  void count_step(bool ends_epoch);

 private:
  struct Loop {
    LoopPlan plan;
    /// Where it ends, in the plan's unit.
    int64_t end = 0;
    int64_t until = 0;
    int64_t until_epoch = INT64_MAX;
    /// 0 unless it has a number of examples.
    int64_t steps_per_epoch = 0;
    /// Where epochs of that length begin: the step, and the epochs before it.
    int64_t first_step = 0;
    int64_t first_epoch = 0;
    /// How it cuts the data, in words. Empty for slots().
    std::string order;

    bool ends_by_epoch() const { return plan.counts_epochs && steps_per_epoch == 0; }
    /// The step's number if all epochs so far had been of this length.
    int64_t even_step(int64_t step) const {
      return step - first_step + first_epoch * steps_per_epoch;
    }
  };

  DataOrder& data_order(int64_t examples, int64_t batch_size, bool shuffle);
  void choose_order(Loop& loop);
  /// Epochs of a new length begin where the last loop ended.
  void place_epochs(Loop& loop) const;
  void warn_if_over(const Loop& loop) const;
  /// A loader that is run again goes as much further.
  int64_t choose_end(const Loop& loop) const;

  const Settings& settings_;
  const JobSpec& spec_;
  const std::atomic<int64_t>& steps_;
  ScriptState& script_;
  Loop loop_;
  /// The last that ran to its end.
  Loop finished_;
  std::optional<DataOrder> data_order_;
  /// Those that this worker has used or spoken of.
  std::set<std::string> orders_;
  /// As in Progress.
  int64_t epochs_ = 0;
  bool ends_epoch_ = false;
  int64_t last_of_stream_ = -1;
};

}  // namespace shardstep
