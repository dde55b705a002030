#pragma once

#include "worker/core/modes/step_mode.h"

namespace shardstep {

/// Every rank takes part in every round, as under DDP.
class FixedStepMode final : public StepMode {
 public:
  explicit FixedStepMode(WorkerState& worker) : worker_(worker) {}

  void begin(bool created) override;
  float step(StepGradient gradient) override;
  void join() override;
  void close() override { follow_others(Operation::Close); }

 private:
  void follow_others(Operation until);

  WorkerState& worker_;
};

}  // namespace shardstep
