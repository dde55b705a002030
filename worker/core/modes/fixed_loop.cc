#include "worker/core/modes/fixed_loop.h"

#include <algorithm>
#include <charconv>

#include <fmt/format.h>

namespace shardstep {
namespace {

/// A metric that counts the batches of a validation.
constexpr const char* kBatchCount = "shardstep.batches";

}  // namespace

FixedLoop::FixedLoop(WorkerState& worker, FixedStepMode& step_mode, Calls calls)
    : worker_(worker), step_mode_(step_mode), calls_(std::move(calls)) {
  const Progress& progress = *worker.session().start().progress;
  worker.loop.restore(progress);
  worker.metrics.of_step = progress.metrics;
  const std::string& owed = find_state(progress, ScriptState::kOwedHooks);
  std::from_chars(owed.data(), owed.data() + owed.size(), owed_);
}

void FixedLoop::owe(unsigned owed) {
  owed_ = owed;
  // Even a 0 is kept. With a state, no step is saved until the ranks have said what it owes.
  worker_.script.keep(ScriptState::kOwedHooks, std::to_string(owed));
}

bool FixedLoop::settle(Owed item) {
  const bool was_owed = (owed_ & item) != 0;
  owe(owed_ & ~item);
  return was_owed;
}

void FixedLoop::begin_loop() {
  state_ = State::kOutside;
  first_step_ = worker_.steps;
  if (worker_.loop.is_running()) worker_.loop.compare_batching(*worker_.session().start().progress);
}

std::optional<Slot> FixedLoop::next_slot(const Advance& advance) {
  const State was = std::exchange(state_, State::kInTask);
  if (was == State::kComputing) {
    state_ = State::kOutside;
    throw slot_without_step();
  }
  if (was == State::kInTask && task() == LoopTask::kValidation) {
    add_metrics(validation_, worker_.metrics.take());
    ++batches_;
  } else {
    validation_.clear();
    batches_ = 0;
  }
  const LoopPlan& plan = worker_.loop.plan();
  if (settle(kAdvance) && advance) advance(worker_.skipped);
  // A resumed script passes through loops that had ended before the step that owes these.
  if (worker_.loop.is_running() || worker_.loop.has_just_ended()) {
    if ((owed_ & kValidation) != 0 && plan.validation_batches > 0) {
      if (const auto batch = go_on_validating())
        return hand_out(LoopTask::kValidation, worker_.steps, *batch);
    }
    settle(kValidation);
    if (settle(kAfterStep) && plan.has_after_step && worker_.settings.rank == 0)
      return hand_out(LoopTask::kAfterStep, worker_.steps, 0);
  }
  if (worker_.loop.is_running()) {
    is_step_open_ = (owed_ & kGradient) != 0;
    owe(kGradient);
    state_ = State::kComputing;
    return hand_out(LoopTask::kGradient, worker_.steps, worker_.settings.rank);
  }
  state_ = State::kOutside;
  if (worker_.steps > first_step_) calls_.checkpoint();
  worker_.loop.finish();
  return std::nullopt;
}

std::optional<int64_t> FixedLoop::go_on_validating() {
  calls_.finish_step();
  const int64_t total = worker_.loop.plan().validation_batches;
  const int64_t next = batches_ * worker_.spec.world_size + worker_.settings.rank;
  if (next < total) return next;
  Metrics own = {{.name = kBatchCount, .weight = static_cast<double>(batches_)}};
  add_metrics(own, validation_);
  Metrics all = step_mode_.sum_over_ranks(std::move(own));
  const auto count = std::find_if(all.begin(), all.end(),
                                  [](const Metric& each) { return each.name == kBatchCount; });
  if (count == all.end() || count->weight != static_cast<double>(total)) {
    throw MismatchError(fmt::format(
        "{}: some ranks have left their loop before the validation of step {}, which needs them "
        "all.",
        job_label(worker_.spec), worker_.steps.load()));
  }
  all.erase(count);
  worker_.metrics.of_validation = std::move(all);
  return std::nullopt;
}

void FixedLoop::check_step() const {
  if (state_ == State::kInTask) throw step_in_hook();
  if (state_ == State::kStepped) throw UsageError("step() was called twice for one slot.");
}

void FixedLoop::describe_step(msg::Commit& commit) {
  if (state_ == State::kComputing) {
    worker_.loop.describe_step(commit);
    commit.batching = worker_.loop.batching();
  }
  ends_epoch_ = commit.ends_epoch;
  to_owe_ = (state_ == State::kComputing ? kAdvance : 0U) |
            (commit.owes_validation ? kValidation : 0U) |
            (commit.owes_after_step ? kAfterStep : 0U);
}

void FixedLoop::on_stepped() {
  worker_.loop.count_step(ends_epoch_);
  if (to_owe_ != owed_) owe(to_owe_);
  if (state_ == State::kComputing) state_ = State::kStepped;
}

}  // namespace shardstep
