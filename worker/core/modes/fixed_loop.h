#pragma once

#include <functional>

#include "worker/core/modes/fixed_step_mode.h"
#include "worker/core/modes/step_loop.h"

namespace shardstep {

/// The loop of a fixed job: a rank computes its own slot of every step, and every so many batches
/// of a validation. Rank 0 runs the hooks.
class FixedLoop final : public StepLoop {
 public:
  /// What the loop needs of its WorkerCore.
  struct Calls {
    /// Installs the rest of a step that overlaps.
    std::function<void()> finish_step;
    std::function<void()> checkpoint;
  };

  /// The job must have started. The first two must outlive it.
  FixedLoop(WorkerState& worker, FixedStepMode& step_mode, Calls calls);

  void begin_loop() override;
  std::optional<Slot> next_slot(const Advance& advance) override;
  void begin_slot() override { reset_script(worker_); }
  void leave_loop() override { state_ = State::kOutside; }
  void check_step() const override;
  void describe_step(msg::Commit& commit) override;
  void on_stepped() override;
  bool is_step_open() const override { return is_step_open_; }
  int64_t weights_serial() const override { return worker_.steps; }
  Pattern pattern() const override { return {worker_.settings.rank, worker_.spec.world_size}; }

 private:
  enum class State { kOutside, kInTask, kComputing, kStepped };
  /// What has still to follow a step. Checkpoints hold it, so that a resumed run does just that.
  /// kGradient is the rest of the next step, once its each_step has run.
  enum Owed : unsigned { kAdvance = 1U, kValidation = 2U, kAfterStep = 4U, kGradient = 8U };

  void owe(unsigned owed);
  /// Whether it was owed.
  bool settle(Owed item);
  /// This rank's next batch, or nothing once all ranks' results are in.
  std::optional<int64_t> go_on_validating();

  WorkerState& worker_;
  FixedStepMode& step_mode_;
  Calls calls_;
  State state_ = State::kOutside;
  /// Where the job was when the loop began.
  int64_t first_step_ = 0;
  unsigned owed_ = 0;
  bool is_step_open_ = false;
  /// What the step in hand will owe, and whether it ends an epoch.
  unsigned to_owe_ = 0;
  bool ends_epoch_ = false;
  /// This rank's batches so far, and their sums.
  int64_t batches_ = 0;
  Metrics validation_;
};

}  // namespace shardstep
