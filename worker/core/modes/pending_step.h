#pragma once

#include <optional>
#include <set>
#include <vector>

#include "worker/core/modes/step_mode.h"

namespace shardstep {

/// A fixed job's step whose weights are still coming while the script goes on. The front end keeps
/// the script from each parameter of the optimizer until it has called need() for it, or finish().
class PendingStep {
 public:
  /// Commits, and returns once the buffers are in. `worker` must outlive it.
  PendingStep(WorkerState& worker, StepGradient gradient);

  /// Returns once this tensor has its new values.
  void need(uint32_t tensor);
  void finish();

 private:
  void follow(const std::function<bool()>& enough);
  void on_chunk(const IncomingChunk& chunk);
  /// Hands tensors back to the script.
  void release(const std::vector<uint32_t>& tensors);

  WorkerState& worker_;
  std::vector<TensorView> values_;
  // Per tensor: its chunks that have not come, and whether it has changed and is not released.
  std::vector<size_t> missing_;
  std::vector<bool> written_;
  std::set<uint32_t> arrived_;
  size_t missing_buffers_ = 0;
  std::optional<msg::Done> done_;
};

}  // namespace shardstep
