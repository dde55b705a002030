#include "worker/core/job/loop_tracker.h"

#include <algorithm>

#include <fmt/format.h>

#include "common/base/text.h"
#include "common/job/run_settings.h"
#include "worker/core/net/network.h"

namespace shardstep {
namespace {

/// Far more than any job has, and far from overflowing.
constexpr int64_t kLongestLoop = INT64_MAX / 4;

void check_validation(const LoopPlan& plan) {
  if (plan.validation_batches < 0 || plan.validation_batches > limits::kValidationBatches) {
    throw UsageError(
        fmt::format("a validation may have {} batches, and this one has {}. Make them larger.",
                    limits::kValidationBatches, plan.validation_batches));
  }
  if (plan.validate_every < 0) {
    throw UsageError(fmt::format("validation is to be every {} steps, which is not above 0.",
                                 plan.validate_every));
  }
}

}  // namespace

int64_t LoopTracker::begin(LoopPlan plan) {
  check_validation(plan);
  Loop loop{.plan = std::move(plan)};
  choose_order(loop);
  place_epochs(loop);
  loop.plan.length = std::clamp<int64_t>(loop.plan.length, 0, kLongestLoop);
  loop.until = loop.end = choose_end(loop);
  if (loop.ends_by_epoch()) {
    loop.until = loop.end > 0 ? INT64_MAX : 0;
    loop.until_epoch = loop.end;
  } else if (loop.plan.counts_epochs) {
    const int64_t most = kLongestLoop / loop.steps_per_epoch;
    loop.until = loop.first_step +
                 std::clamp<int64_t>(loop.end - loop.first_epoch, 0, most) * loop.steps_per_epoch;
  }
  warn_if_over(loop);
  orders_.insert(loop.order);
  script_.keep(ScriptState::kBatching, loop.order);
  last_of_stream_ = -1;
  loop_ = std::move(loop);
  return loop_.until;
}

void LoopTracker::choose_order(Loop& loop) {
  const LoopPlan& plan = loop.plan;
  if (!plan.batch_size) return;
  if (!plan.stream.empty()) {
    loop.order = fmt::format("batches of {} from the stream {}", *plan.batch_size, plan.stream);
    return;
  }
  const DataOrder& order = data_order(plan.examples, *plan.batch_size, plan.shuffle);
  loop.steps_per_epoch = order.steps_per_epoch();
  loop.order = order.describe();
  // An elastic job has the seed among its settings.
  if (plan.shuffle && settings_.seed != spec_.seed)
    loop.order += fmt::format(" with seed {}", settings_.seed);
}

void LoopTracker::place_epochs(Loop& loop) const {
  const Loop& last = finished_;
  if (loop.steps_per_epoch == last.steps_per_epoch) {
    loop.first_step = last.first_step;
    loop.first_epoch = last.first_epoch;
    return;
  }
  // A loader that is given steps has its order from the step alone.
  if (loop.steps_per_epoch > 0 && !loop.plan.counts_epochs) return;
  if (!last.plan.stream.empty()) {
    throw UsageError(
        "a worker that starts later could not tell where the stream of the loop before has ended. "
        "So give this loader() steps, and not epochs.");
  }
  loop.first_step = last.until;
  loop.first_epoch =
      last.steps_per_epoch == 0
          ? last.first_epoch
          : (last.even_step(last.until) + last.steps_per_epoch - 1) / last.steps_per_epoch;
}

int64_t LoopTracker::choose_end(const Loop& loop) const {
  const Loop& last = finished_;
  const LoopPlan& plan = loop.plan;
  if (loop.order.empty() || last.order.empty() || plan.length != last.plan.length ||
      plan.counts_epochs != last.plan.counts_epochs) {
    return plan.length;
  }
  if (last.end == plan.length) {
    say(fmt::format("{}: loader() is run again with the same {}, and so takes {} more.",
                    job_label(spec_), plan.counts_epochs ? "epochs" : "steps", plan.length));
  }
  return std::min(last.end + plan.length, kLongestLoop);
}

// No error: a script may well run its loop once more, in case it had left it early.
void LoopTracker::warn_if_over(const Loop& loop) const {
  const Loop& last = finished_;
  if (loop.end == 0 || loop.ends_by_epoch() != last.ends_by_epoch()) return;
  if (loop.ends_by_epoch() ? loop.end > last.end : loop.until > last.until) return;
  if (loop.plan.counts_epochs) {
    return say(fmt::format(
        "{}: warning: this loop is to end at epoch {}, which the one before has reached, so it "
        "does nothing. Epochs count from the start of the job.",
        job_label(spec_), loop.end));
  }
  say(fmt::format(
      "{}: warning: this loop is to end at step {}, and the one before ran to step {}, so it "
      "does nothing. Steps count from the start of the job: pass {} for {} more.",
      job_label(spec_), loop.end, last.until, last.until + loop.end, loop.end));
}

void LoopTracker::finish() {
  if (loop_.until >= finished_.until || finished_.ends_by_epoch()) finished_ = loop_;
}

std::string LoopTracker::batching() const {
  std::string hooks;
  if (const int64_t batches = plan().validation_batches; batches > 0) {
    hooks = fmt::format(", with {} batches of validation", batches);
    if (plan().validate_every > 0) hooks += fmt::format(" every {} steps", plan().validate_every);
  }
  // A fixed job calls only rank 0's.
  if (plan().has_after_step && is_open(spec_)) hooks += ", with after_step";
  return (loop_.order.empty() && !hooks.empty() ? "the script's batches" : loop_.order) + hooks;
}

msg::Request LoopTracker::request() const {
  msg::Request request;
  request.until = loop_.until;
  request.until_epoch = loop_.ends_by_epoch() ? loop_.until_epoch : 0;
  request.batching = batching();
  request.validation_batches = plan().validation_batches;
  request.has_after_step = plan().has_after_step;
  return request;
}

std::vector<int64_t> LoopTracker::batch_indices(int64_t examples, int64_t batch_size, bool shuffle,
                                                Slot slot) {
  return data_order(examples, batch_size, shuffle).indices(loop_.even_step(slot.step), slot.slot);
}

DataOrder& LoopTracker::data_order(int64_t examples, int64_t batch_size, bool shuffle) {
  const DataOrder::Plan plan{examples, batch_size, spec_.world_size,
                             shuffle ? std::optional(settings_.seed) : std::nullopt};
  return data_order_ && data_order_->plan() == plan ? *data_order_ : data_order_.emplace(plan);
}

// The coordinator holds the workers of one run to one batching. A new run may change it.
void LoopTracker::compare_batching(const Progress& progress) {
  const std::string& saved = find_state(progress, ScriptState::kBatching);
  if (saved.empty() || loop_.order.empty() || !orders_.insert(saved).second) return;
  if (!is_open(spec_) && settings_.rank != 0) return;
  say(fmt::format(
      "{}: warning: up to step {} its loader() took {}, and it now takes {}. The order of the "
      "data changes with that, so examples of this epoch may be repeated or left out. {}",
      job_label(spec_), progress.steps, printable(saved), loop_.order, how_to_start_afresh(spec_)));
}

void LoopTracker::restore(const Progress& progress) {
  epochs_ = static_cast<int64_t>(progress.epochs);
  ends_epoch_ = progress.ends_epoch;
}

int64_t LoopTracker::epoch() const {
  return loop_.steps_per_epoch > 0 ? loop_.even_step(steps_) / loop_.steps_per_epoch : epochs_;
}

bool LoopTracker::epoch_ended() const {
  return loop_.steps_per_epoch > 0
             ? steps_ > 0 && loop_.even_step(steps_) % loop_.steps_per_epoch == 0
             : ends_epoch_;
}

void LoopTracker::describe_step(msg::Commit& commit) const {
  const int64_t done = steps_ + 1;
  commit.ends_epoch = loop_.steps_per_epoch > 0 ? loop_.even_step(done) % loop_.steps_per_epoch == 0
                                                : last_of_stream_ == steps_;
  const bool ends_loop =
      done >= loop_.until || (commit.ends_epoch && epochs_ + 1 >= loop_.until_epoch);
  const bool is_due =
      plan().validate_every > 0 ? done % plan().validate_every == 0 : commit.ends_epoch;
  commit.owes_validation = plan().validation_batches > 0 && (is_due || ends_loop);
  commit.owes_after_step = plan().has_after_step;
}

void LoopTracker::count_step(bool ends_epoch) {
  ends_epoch_ = ends_epoch;
  epochs_ += ends_epoch ? 1 : 0;
}

}  // namespace shardstep
