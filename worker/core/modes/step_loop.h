#pragma once

#include <functional>
#include <optional>

#include "shardstep/slots.h"
#include "worker/core/job/worker_state.h"

namespace shardstep {

/// Hands a script's loop over slots() or loader() its tasks, one after another.
class StepLoop {
 public:
  using Advance = std::function<void(bool skipped)>;

  /// As in Lease.
  struct Pattern {
    uint32_t position = 0;
    uint32_t stride = 1;
  };

  virtual ~StepLoop() = default;

  /// WorkerState::loop has just begun another.
  virtual void begin_loop() = 0;
  /// As Job::next_slot().
  virtual std::optional<Slot> next_slot(const Advance& advance) = 0;
  /// Undoes what the script has done since next_slot(), and seeds its generators.
  virtual void begin_slot() = 0;
  /// The script has left its loop.
  virtual void leave_loop() = 0;
  /// Throws UsageError if this is no time for a step.
  virtual void check_step() const = 0;
  /// The script is about to commit a step.
  virtual void describe_step(msg::Commit& commit) = 0;
  /// And that has returned.
  virtual void on_stepped() {}

  /// Whether the script's state already has the effect of this step's each_step.
  virtual bool is_step_open() const { return false; }
  /// Which tasks this worker will probably get.
  virtual Pattern pattern() const = 0;
  /// Changes whenever the model has been given weights.
  virtual int64_t weights_serial() const = 0;
  /// As Request::load_us.
  virtual void set_load_time(std::optional<double> /*seconds*/) {}

  LoopTask task() const { return task_; }
  void forget_task() { task_ = LoopTask::kGradient; }

 protected:
  std::optional<Slot> hand_out(LoopTask task, int64_t step, int64_t slot) {
    task_ = task;
    slot_ = {step, static_cast<int>(slot)};
    return slot_;
  }
  const Slot& slot() const { return slot_; }

  /// Drops gradients and metrics, and seeds the generators for the task in hand.
  void reset_script(WorkerState& worker) const {
    worker.metrics.take();
    worker.model.begin_slot(task_ == LoopTask::kValidation
                                ? validation_seed(worker.settings.seed, slot_.slot)
                                : slot_seed(worker.settings.seed, slot_.step, slot_.slot));
  }

  static UsageError slot_without_step() {
    return UsageError(
        "the loop over slots() went on without calling step(). Every slot must, or its step would "
        "never end. For a slot without data, call step() with no gradients.");
  }
  static UsageError step_in_hook() {
    return UsageError("step() belongs in the loop's body, and not in after_step or a validation.");
  }

 private:
  LoopTask task_ = LoopTask::kGradient;
  Slot slot_;
};

}  // namespace shardstep
