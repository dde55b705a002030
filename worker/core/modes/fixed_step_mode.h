#pragma once

#include "worker/core/modes/step_mode.h"

namespace shardstep {

/// Every rank takes part in every round, as under DDP.
class FixedStepMode : public StepMode {
 public:
  explicit FixedStepMode(WorkerState& worker) : worker_(worker) {}

  void begin(bool created) override;
  float step(StepGradient gradient) override;
  void join() override;
  void close() override { follow_others(Operation::Close); }
  /// A round that changes nothing. Ranks that have joined add nothing to it.
  Metrics sum_over_ranks(Metrics own) {
    return follow_others(Operation::Join, std::move(own)).metrics;
  }

 protected:
  WorkerState& worker() const { return worker_; }
  /// Adds nothing to the others' rounds, until every rank has said the same.
  msg::Done follow_others(Operation until, Metrics metrics = {});
  /// Throws UsageError if this process has another optimizer in the same run.
  void refuse_siblings() const;

 private:
  WorkerState& worker_;
};

}  // namespace shardstep
