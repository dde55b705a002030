#pragma once

#include <map>
#include <optional>
#include <set>

#include "worker/core/modes/step_mode.h"

namespace shardstep {

/// Local steps. The front end's optimizer changes the weights, and step() counts that. When a
/// fragment falls due it pushes the global weights minus the worker's, and `delay` steps later it
/// merges the answer. Meanwhile the link thread sees the round through.
///
/// A worker that has missed a round, or lost its connection, starts again as a newcomer does.
class LocalStepMode final : public StepMode {
 public:
  explicit LocalStepMode(WorkerState& worker) : worker_(worker), work_(worker.spec.fragments) {}

  void begin(bool created) override;
  float step(StepGradient gradient) override;
  void join() override;
  void close() override;

  /// For a worker that is several ranks.
  void set_batches_per_step(uint32_t batches) { batches_per_step_ = batches; }
  /// Returns once the session is free for another call. A merge still waits for its step.
  void settle();

 private:
  /// Runs `work` from the global weights, again if the session is lost during it.
  void synchronized(const std::function<void()>& work);
  void start_over();
  uint64_t& due_work();
  bool is_hurried() const;
  void push(bool closing);
  /// Takes what has come of the lease and the weights that are on their way.
  void receive(bool waits);
  void finish_round();
  /// Writes the global weights of these chunks into the model, or if it `merges` their mean with
  /// it.
  void install(const std::set<uint32_t>& chunks, bool merges);
  void refuse_thawed_parameters() const;

  WorkerState& worker_;
  uint32_t batches_per_step_ = 1;
  /// By fragment: the batches since it was last pushed or replaced.
  std::vector<uint64_t> work_;
  /// By chunk: as the servers last sent it. Frozen ones are kept only until they are installed.
  std::map<uint32_t, Bytes> global_;
  /// The chunks that have come and are not in the model.
  std::set<uint32_t> arrived_;
  msg::Lease lease_;
  enum class Awaited { kNothing, kLease, kWeights };
  Awaited awaited_ = Awaited::kNothing;
  /// The step at which the last push's answer is to be merged.
  std::optional<int64_t> merge_at_;
  /// Whether the model has yet to be given the job's present weights.
  bool is_adrift_ = true;
  /// Whether the job had gone past the round of the last fetch.
  bool was_overtaken_ = false;
  uint64_t rejoins_ = 0;
  BytePool pool_;
};

}  // namespace shardstep
