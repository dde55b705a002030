#include "worker/core/modes/replicated_step_mode.h"

namespace shardstep {

void ReplicatedStepMode::begin(bool created) {
  first_step_ = own_step_ = snapshot_step_ = worker().steps;
  FixedStepMode::begin(created);
  snapshots_.note_stored_weights();
  created ? snapshots_.take_together("the optimizer's constructor", true, false)
          : snapshots_.restore_state();
}

void ReplicatedStepMode::prepare_step() {
  WorkerState& state = worker();
  const int64_t steps_here = state.steps - first_step_;
  averager_.finish();
  // State that cannot be saved is better refused now than at the first checkpoint.
  if (steps_here == 1) state.model.optimizer_state();
  if (steps_here > 0 && TensorFingerprint::is_thorough(steps_here)) {
    std::vector<bool> compared = averager_.own_tensors();
    const ParameterGroups groups = state.groups();
    for (size_t i = 0; i < compared.size(); ++i) {
      compared[i] = compared[i] && (groups.of_tensor[i] >= 0 ||
                                    state.spec.tensors[i].kind == TensorKind::Parameter);
    }
    snapshots_.check_replicas("step()", compared);
  }
  if (state.owes_snapshot) {
    snapshots_.take_together("step()", true, false);
    snapshot_step_ = state.steps;
  }
}

float ReplicatedStepMode::step(StepGradient gradient) {
  // For the next optimizer of this process to know the model by.
  for (size_t i = 0; i < gradient.values.size(); ++i)
    worker().guard.accept(i, gradient.values[i], std::nullopt);
  FixedStepMode::step(std::move(gradient));
  own_step_ = worker().steps;
  return 1;
}

void ReplicatedStepMode::checkpoint() {
  averager_.resend();
  snapshots_.checkpoint();
  snapshot_step_ = worker().steps;
}

void ReplicatedStepMode::join() {
  refuse_siblings();
  meet(false);
}

void ReplicatedStepMode::close() {
  while (!meet(true)) {
  }
  const std::vector<TensorView> values = worker().values();
  for (size_t i = 0; i < values.size(); ++i) worker().guard.accept(i, values[i], std::nullopt);
  follow_others(Operation::Close);
}

bool ReplicatedStepMode::meet(bool is_closing) {
  const std::string what = "join() or close()";
  WorkerState& state = worker();
  averager_.finish();
  averager_.forget();
  averager_.reset_order();
  collectives_.abstain();
  follow_others(Operation::Join);

  const bool is_behind = std::exchange(own_step_, state.steps) < state.steps;
  const JobCollectives::Integers any = collectives_.all_reduce(
      what, Combiner::Max, {is_behind ? 1 : 0, is_closing ? 0 : 1, state.owes_snapshot ? 1 : 0});
  const bool any_is_behind = any[0] != 0;
  const bool all_close = any[1] == 0;
  if (!any_is_behind && !all_close && any[2] == 0) return false;
  snapshots_.take_together(what, !is_behind, all_close);
  snapshot_step_ = state.steps;
  // Until every share is in, none may fetch the snapshot or begin another.
  collectives_.all_reduce(what, Combiner::Max, {0});
  if (is_behind) take_up_servers_copy();
  return all_close;
}

void ReplicatedStepMode::take_up_servers_copy() {
  worker().pull_weights();
  snapshots_.note_stored_weights();
  snapshots_.restore_state();
}

}  // namespace shardstep
