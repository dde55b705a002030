#pragma once

#include <map>
#include <optional>

#include "worker/core/modes/post_step_edit_detector.h"
#include "worker/core/modes/sigterm_deferral.h"
#include "worker/core/modes/step_loop.h"
#include "worker/core/modes/step_mode.h"

namespace shardstep {

/// The worker does whichever tasks it is leased. Before each, all that its result could depend on
/// is put as the job has it, so the result is the same whoever computes it.
class ElasticStepMode final : public StepMode, public StepLoop {
 public:
  explicit ElasticStepMode(WorkerState& worker) : worker_(worker), post_step_edits_(worker) {}

  void begin(bool created) override;
  float step(StepGradient gradient) override;
  void join() override { give_back(); }
  void close() override;

  void begin_loop() override;
  std::optional<Slot> next_slot(const Advance& advance) override;
  void begin_slot() override;
  void leave_loop() override;
  void check_step() const override;
  void describe_step(msg::Commit& commit) override { worker_.loop.describe_step(commit); }
  Pattern pattern() const override { return {lease_.position, std::max(lease_.stride, 1U)}; }
  int64_t weights_serial() const override { return installs_; }
  void set_load_time(std::optional<double> seconds) override;

 private:
  enum class State {
    kNoSlot,
    kComputing,
    /// The slot was lost with the session. The script does not know, and finishes it for nothing.
    kInVain,
    kStepped,
    /// The lease is not for a gradient.
    kInTask,
  };

  bool owes_gradient() const { return state_ == State::kComputing || state_ == State::kInVain; }
  /// Of the lease in hand. Null unless the state is kInTask.
  std::unique_ptr<msg::TaskResult> take_result();
  /// Waits for a lease, or until the loop's last step is saved.
  void await_lease(msg::Request request);
  /// Returns false if the job has moved past the lease before its weights could be had.
  bool lease_and_install(msg::Request request);
  /// Puts all but the weights as the lease needs them.
  void restore_script(const Advance& advance);
  void restore_buffers();
  void set_state(State state);
  void give_back();
  /// Ends the process, if it has had a SIGTERM and has no work in hand.
  void heed_sigterm();

  WorkerState& worker_;
  PostStepEditDetector post_step_edits_;
  State state_ = State::kNoSlot;
  msg::Lease lease_;
  Progress progress_;
  /// The round of this session whose weights the model has.
  std::optional<uint64_t> installed_;
  int64_t installs_ = 0;
  /// By chunk.
  std::map<uint32_t, IncomingChunk> buffers_;
  bool overflow_is_expected_ = true;
  int64_t load_us_ = -1;
  /// Set inside a loop.
  std::optional<SigtermDeferral> sigterm_;
};

}  // namespace shardstep
