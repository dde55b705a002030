#pragma once

#include "worker/core/modes/stepping.h"

namespace shardstep {

/// Every rank takes part in every round, as under DDP.
class FixedStepping final : public Stepping {
 public:
  explicit FixedStepping(Worker& worker) : worker_(worker) {}

  void begin(bool created) override;
  float step(Gradient gradient) override;
  void join() override;
  void close() override { follow_others(Operation::Close); }

 private:
  void follow_others(Operation until);

  Worker& worker_;
};

}  // namespace shardstep
