#pragma once

#include "worker/core/modes/fixed_step_mode.h"
#include "worker/core/replica/gradient_averager.h"
#include "worker/core/replica/snapshotter.h"

namespace shardstep {

/// step_on="workers": a fixed job in which every rank runs the optimizer on averaged gradients. A
/// step's round then only counts it, compares the hyperparameters and shares the buffers.
class ReplicatedStepMode final : public FixedStepMode {
 public:
  explicit ReplicatedStepMode(WorkerState& state)
      : FixedStepMode(state),
        collectives_(state),
        averager_(state, collectives_),
        snapshots_(state, collectives_) {}

  void begin(bool created) override;
  /// Before the optimizer runs. The weights are then as the last step and the script's edits have
  /// left them, so that is when snapshots are taken and replicas compared.
  void prepare_step() override;
  /// After it has run.
  float step(StepGradient gradient) override;
  void join() override;
  void close() override;

  void checkpoint();
  /// Rank 0's weights have just become everybody's.
  void on_weights_pushed() { snapshots_.note_stored_weights(); }
  int64_t sum_over_ranks(const std::string& what, int64_t value) {
    return collectives_.all_reduce(what, Combiner::Sum, {value}).front();
  }
  GradientAverager& averager() { return averager_; }
  /// The steps that the servers have no snapshot of, as far as this rank knows.
  int64_t unsaved_steps() const { return worker().steps - snapshot_step_; }

 private:
  /// Joins, and then brings the ranks that joined early up to date. Returns true if all are
  /// closing.
  bool meet(bool is_closing);
  void take_up_servers_copy();

  JobCollectives collectives_;
  GradientAverager averager_;
  Snapshotter snapshots_;
  /// The job's step when this run began, and when this rank's weights were last the job's.
  int64_t first_step_ = 0;
  int64_t own_step_ = 0;
  int64_t snapshot_step_ = 0;
};

}  // namespace shardstep
