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
  const int64_t unit = loop.plan.counts_epochs ? std::max<int64_t>(loop.steps_per_epoch, 1) : 1;
  loop.length = std::clamp<int64_t>(loop.plan.length, 0, kLongestLoop / unit) * unit;
  const int64_t end = choose_end(loop);
  loop.until = loop.ends_by_epoch() && end > 0 ? INT64_MAX : end;
  if (loop.ends_by_epoch()) loop.until_epoch = end;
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

int64_t LoopTracker::choose_end(const Loop& loop) const {
  const Loop& last = finished_;
  if (loop.ends_by_epoch() != last.ends_by_epoch()) return loop.length;
  const bool in_epochs = loop.plan.counts_epochs;
  if (!loop.order.empty() && !last.order.empty() && loop.length == last.length) {
    if (last.end() == loop.length) {
      say(fmt::format("{}: loader() is run again with the same {}, and so takes {} more.",
                      job_label(spec_), in_epochs ? "epochs" : "steps", loop.plan.length));
    }
    return std::min(last.end() + loop.length, kLongestLoop);
  }
  // No error: a script may well run its loop once more, in case it had left it early.
  if (loop.length > 0 && loop.length <= last.end()) {
    const std::string advice =
        in_epochs ? "Epochs count from the start of the job, so pass more of them."
                  : fmt::format("Steps count from the start of the job: pass {} for {} more.",
                                last.end() + loop.length, loop.length);
    say(fmt::format(
        "{0}: warning: this loop is to end at {1} {2}, and the one before ran to {1} {3}, so it "
        "does nothing. {4}",
        job_label(spec_), loop.ends_by_epoch() ? "epoch" : "step", loop.length, last.end(),
        advice));
  }
  return loop.length;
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
  return loop_.steps_per_epoch > 0 ? steps_ / loop_.steps_per_epoch : epochs_;
}

bool LoopTracker::epoch_ended() const {
  return loop_.steps_per_epoch > 0 ? steps_ > 0 && steps_ % loop_.steps_per_epoch == 0
                                   : ends_epoch_;
}

void LoopTracker::describe_step(msg::Commit& commit) const {
  const int64_t done = steps_ + 1;
  commit.ends_epoch =
      loop_.steps_per_epoch > 0 ? done % loop_.steps_per_epoch == 0 : last_of_stream_ == steps_;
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
