#pragma once

#include "worker/core/job/worker_state.h"

namespace shardstep {

/// One step's gradient. Its chunks have gone to WorkerState::route.
struct StepGradient {
  msg::Commit commit;
  OutgoingRows rows;
  /// The model's parameters and buffers.
  std::vector<TensorView> values;
  /// A loss scaler is at work.
  bool overflow_is_expected = false;
};

/// What step(), join() and close() mean in one kind of job.
class StepMode {
 public:
  virtual ~StepMode() = default;

  /// Called once, when the job exists. Unless this worker has `created` it, the model has yet to
  /// get the job's weights.
  virtual void begin(bool created) = 0;
  /// Whether gradients may leave while backward is still at work.
  virtual bool pushes_early() const { return true; }
  /// Before the gradients of a step are looked at.
  virtual void prepare_step() {}
  /// Returns what clipping has multiplied the gradient by.
  virtual float step(StepGradient gradient) = 0;
  virtual void join() = 0;
  virtual void close() = 0;
};

/// Leaves an open job that has been saved.
inline void leave(WorkerState& worker) {
  try {
    worker.session().ask<msg::Done>(msg::Leave{});
  } catch (const PeerLostError&) {
    // The work is safe, and a job that has lost this worker has no need to hear it go.
  }
}

inline void save_and_leave(WorkerState& worker) {
  worker.sessions->insist([&] { worker.session().checkpoint(); });
  leave(worker);
}

}  // namespace shardstep
