#include "server/coordinator/checkpoint_scheduler.h"

#include <algorithm>
#include <bit>

#include <fmt/format.h>

#include "server/protocol/decision.h"

namespace shardstep {
namespace {

/// Between attempts at a run's last checkpoint, or at one that seeds backups.
constexpr std::chrono::seconds kRetryInterval(2);

/// What the steps so far have left, of which a worker's report knows nothing.
void carry_over(const Progress& from, Progress& to) {
  to.steps = from.steps;
  to.epochs = from.epochs;
  to.ends_epoch = from.ends_epoch;
  to.metrics = from.metrics;
  to.settings = from.settings;
}

}  // namespace

CheckpointScheduler::CheckpointScheduler(CoordinatorContext& context, const RestoredJob& restored)
    : context_(context),
      saver_(context, restored),
      index_(restored.index),
      last_attempt_(context.out.now()) {
  index_.steps.resize(context.spec.tensors.size());
  index_.arrays.resize(context.spec.tensors.size());
  if (restored.origin == Origin::Resumed) {
    current_ = {.progress = restored.progress, .whole = true, .described = true};
    created_ = true;
  }
  if (const auto& held = restored.description) {
    current_ = {held->version, restored.progress, held->is_whole, held->is_described};
    created_ = held->is_created;
  }
  if (restored.origin == Origin::Resumed && !restored.checkpoints.empty()) {
    const uint64_t step = restored.checkpoints.front().step;
    saved_ = restored.description ? Version{.progress = {.steps = step}} : current_;
    context_.stats.on_checkpoint({.step = step}, context_.out.now());
  }
  // Any run but a job's first may have backups that lack its version, or its older checkpoints.
  is_seeding_ = is_replicated(context.spec) && restored.origin != Origin::New;
  // After a loss the workers come first, and the checkpoint follows their first round.
  due_ = is_seeding_ && created_ && !(restored.description && saved_);
  share();
}

void CheckpointScheduler::share() const {
  if (!replicates_rounds(context_.spec)) return;
  msg::Describe description;
  description.version = current_.number;
  description.progress = boxed(current_.progress);
  description.is_whole = current_.whole;
  description.is_described = current_.described;
  description.is_created = created_;
  description.job_id = saver_.job_id();
  description.runs = saver_.runs();
  description.snapshots = context_.snapshots;
  context_.tell(context_.shards, 0, std::move(description));
}

void CheckpointScheduler::amend(Progress progress) {
  current_.progress = std::move(progress);
  share();
}

void CheckpointScheduler::doubt_description() {
  if (std::exchange(current_.described, false)) share();
}

void CheckpointScheduler::describe(Progress progress) {
  carry_over(current_.progress, progress);
  if (!std::exchange(current_.described, true) || progress != current_.progress)
    amend(std::move(progress));
  save_if_due();
}

// Replicas keep every version for a round, since the next run may have to go back to it.
bool CheckpointScheduler::keep_current() {
  if (!current_.savable() && !replicates_rounds(context_.spec)) return false;
  restore_point_ = current_.savable() ? std::optional(current_) : std::nullopt;
  return true;
}

bool CheckpointScheduler::advance_to_snapshot() {
  const bool keep = keep_current();
  if (!created_) created_ = due_ = true;
  current_ = {.number = current_.number + 1, .progress = current_.progress, .whole = true};
  share();
  return keep;
}

bool CheckpointScheduler::advance(const msg::Decision& decision, Progress progress,
                                  bool described) {
  const bool keep = keep_current();
  const bool is_step = decision.operation == Operation::Step;
  const bool sets_state = decision.operation == Operation::SetState;
  const bool ends_state = sets_state && decision.array + size_t{1} == kStateArrays;
  if (context_.spec.mode == Mode::Async) {
    if (sets_state) index_ = *decision.index;
    count_updates(context_.spec, decision, index_);
  }
  if (!created_ && (ends_state || is_step)) created_ = due_ = true;
  const uint64_t before = steps();
  const uint64_t after =
      context_.spec.mode == Mode::Local ? std::max(before, progress.steps) : before + 1;
  if (is_step)
    context_.stats.on_step(before, !decision.skip.empty(), context_.out.now(), after - before);
  carry_over(current_.progress, progress);
  if (is_step) {
    progress.steps = after;
    progress.epochs += decision.ends_epoch ? 1 : 0;
    progress.ends_epoch = decision.ends_epoch;
    progress.metrics = decision.metrics;
  }
  const bool whole = !steps_on_workers(context_.spec) && (sets_state ? ends_state : created_);
  current_ = {current_.number + 1, std::move(progress), whole, described};
  const uint64_t every = context_.spec.checkpoint_every;
  if (is_step && every != 0 && after / every > before / every) due_ = true;
  if (is_seeding_ && created_ && !saver_.busy() && failures_ == 0) due_ = true;
  share();
  return keep;
}

void CheckpointScheduler::request() {
  if (finishing_) return;
  due_ = true;
  if (!current_.savable() && restore_point_ && !saver_.busy() &&
      (!saved_ || saved_->number < restore_point_->number)) {
    save(*restore_point_);
  }
  save_if_due();
}

void CheckpointScheduler::request_for(uint32_t worker) {
  waiting_.push_back(worker);
  due_ = true;
}

void CheckpointScheduler::finish(uint64_t version) {
  finishing_ = true;
  const uint64_t decided = steps();
  if (current_.number > version || !current_.savable())
    current_ = restore_point_.value_or(Version());
  const uint64_t safe = std::max({steps(), saved_.value_or(Version()).progress.steps,
                                  saving_.value_or(Version()).progress.steps});
  if (steps_on_workers(context_.spec) && decided > safe) {
    context_.out.warn(
        fmt::format("the steps from {} to {} cannot be saved, since the workers ran the optimizer "
                    "and have sent no snapshot of them.",
                    safe, decided));
  } else if (decided > safe + 2 && context_.spec.mode != Mode::Local) {
    context_.out.warn(
        fmt::format("the steps from {} to {} cannot be saved, since the workers' registered state "
                    "is too large to come with every step. Save more often, or keep it smaller.",
                    safe, decided));
  }
  due_ = true;
  error_.clear();
  save_if_due();
}

void CheckpointScheduler::on_tick() {
  const double interval = context_.spec.checkpoint_seconds;
  const bool changed = !saved_ || saved_->number != current_.number;
  if (!finishing_ && changed && interval > 0 && !saver_.busy() &&
      seconds(context_.out.now() - last_attempt_) >= interval) {
    request();
  }
  if (is_seeding_ && !finishing_ && !saver_.busy() &&
      context_.out.now() - last_attempt_ >= kRetryInterval) {
    due_ = due_ || created_;
  }
  save_if_due();
}

void CheckpointScheduler::save_if_due() {
  if (!due_ || !current_.savable() || saver_.busy()) return;
  if (finishing_ && !error_.empty() && context_.out.now() - last_attempt_ < kRetryInterval) return;
  due_ = false;
  if (saved_ && (finishing_ || !is_seeding_) &&
      (saved_ == current_ || saved_->number > current_.number)) {
    return release(waiting_, {});
  }
  being_served_ = std::exchange(waiting_, {});
  save(current_);
}

void CheckpointScheduler::save(const Version& version) {
  saving_ = version;
  saving_seeds_ = is_seeding_ && !finishing_ && version.number == current_.number;
  saver_.start(version.number, version.progress, index_, saving_seeds_);
}

void CheckpointScheduler::on_saved(uint32_t shard, const msg::Saved& answer) {
  const auto outcome = saver_.on_saved(shard, answer);
  if (!outcome || !saving_) return;
  last_attempt_ = context_.out.now();
  error_ = *outcome;
  if (error_.empty()) {
    saved_ = saving_;
    is_seeding_ = is_seeding_ && !saving_seeds_;
    if (std::exchange(failures_, 0) > 0) {
      context_.alert(
          fmt::format("checkpoints work again: step {} is durable.", saving_->progress.steps));
    }
  } else if (finishing_ && saving_->number > current_.number) {
    error_.clear();  // Its round was never finished.
  } else {
    due_ = due_ || finishing_;
    context_.stats.on_checkpoint_failure();
    // At the 1st, 2nd, 4th and 8th time and so on.
    if (std::has_single_bit(++failures_)) {
      context_.alert(fmt::format("{} {} Failures in a row: {}.", error_,
                                 finishing_ ? "The servers keep the step in memory and try again."
                                            : "Training goes on, and older checkpoints are intact.",
                                 failures_));
    }
  }
  saving_.reset();
  release(being_served_, error_);
  save_if_due();
}

void CheckpointScheduler::release(std::vector<uint32_t>& workers, const std::string& error) const {
  for (const uint32_t worker : std::exchange(workers, {})) {
    context_.tell(context_.workers, worker, msg::Checkpointed{.error = error});
  }
}

std::string CheckpointScheduler::waiting_for() const {
  return finishing_ && !error_.empty() ? error_ : saver_.waiting_for();
}

}  // namespace shardstep
