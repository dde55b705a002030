#pragma once

#include <map>
#include <optional>
#include <set>
#include <string>

#include "shardstep/slots.h"
#include "worker/core/modes/post_step_edit_detector.h"
#include "worker/core/modes/step_mode.h"

namespace shardstep {

/// The worker computes whichever slots it is leased. Before each, all that its gradient could
/// depend on is put as the job has it, so the gradient is the same whoever computes it.
class ElasticStepMode final : public StepMode {
 public:
  explicit ElasticStepMode(WorkerState& worker) : worker_(worker), post_step_edits_(worker) {}

  void begin(bool created) override;
  void prepare_step() override;
  float step(StepGradient gradient) override;
  void join() override { give_back(); }
  void close() override;

  /// Returns the step at which a loop over `steps` ends. That is `steps`, except that a loader that
  /// is run again takes as many more. `batching` describes a loader, and is empty for slots().
  int64_t begin_loop(int64_t steps, std::string batching);
  /// Waits for a slot and installs its step's weights. Nothing once the job has done `total_steps`,
  /// and has saved them.
  std::optional<Slot> next_slot(int64_t total_steps, const std::function<void(bool)>& advance);
  /// Undoes whatever the script has done since next_slot(), and seeds its generators.
  void begin_slot();
  /// The script has left its loop.
  void give_back();

 private:
  enum class State {
    kNoSlot,
    kComputing,
    /// The slot was lost with the session. The script does not know, and finishes it for nothing.
    kInVain,
    kStepped,
  };

  struct Loop {
    int64_t steps = 0;
    int64_t end = 0;
    std::string batching;
  };

  /// Returns false if the job has moved past the lease before its weights could be had.
  bool lease_and_install(uint64_t until);
  void restore_buffers();
  void set_state(State state);
  void tell_of_new_batching();

  WorkerState& worker_;
  PostStepEditDetector post_step_edits_;
  State state_ = State::kNoSlot;
  Loop loop_;
  /// The last that ran to its end.
  Loop finished_loop_;
  /// Those that this worker has used or spoken of.
  std::set<std::string> batchings_;
  msg::Lease lease_;
  Progress progress_;
  /// The round of this session whose weights the model has.
  std::optional<uint64_t> installed_;
  /// By chunk.
  std::map<uint32_t, IncomingChunk> buffers_;
  bool overflow_is_expected_ = true;
};

}  // namespace shardstep
