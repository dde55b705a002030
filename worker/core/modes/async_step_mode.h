#pragma once

#include "common/job/staleness.h"
#include "worker/core/modes/step_mode.h"

namespace shardstep {

/// Hogwild: the worker clips its own gradient, pushes it in step(), and goes on with the weights
/// that come back. If its connection drops it rejoins and sends the same push again.
class AsyncStepMode final : public StepMode {
 public:
  explicit AsyncStepMode(WorkerState& worker) : worker_(worker) {}

  void begin(bool created) override;
  bool pushes_early() const override { return false; }
  void prepare_step() override { chunks_.clear(); }
  float step(StepGradient gradient) override;
  void join() override;
  void close() override;

  const Staleness& staleness() const { return staleness_; }

 private:
  /// Of the gradient that the servers will apply, before clipping.
  double norm_of(const StepGradient& gradient) const;
  void next_turn(msg::NextTurn request);

  WorkerState& worker_;
  /// Of the step that is being packed.
  std::vector<OutgoingChunk> chunks_;
  uint64_t pushes_ = 0;
  Staleness staleness_;

  // Rejoining may clear the first two, and sets the third.
  bool has_turn_ = false;
  bool is_known_ = false;
  bool needs_weights_ = true;
};

}  // namespace shardstep
