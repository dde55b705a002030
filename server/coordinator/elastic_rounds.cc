#include "server/coordinator/elastic_rounds.h"

#include <algorithm>

#include <fmt/format.h>

#include "server/protocol/decision.h"
#include "server/protocol/message_checks.h"

namespace shardstep {
namespace {

/// Bad luck seldom takes this many workers in a row from one slot of one step.
constexpr uint32_t kMostLosses = 5;
/// For each worker: how far validation may run ahead of the first batch that is missing.
constexpr uint64_t kBatchesAhead = 16;

}  // namespace

ElasticRounds::ElasticRounds(CoordinatorContext& context, CheckpointScheduler& scheduler,
                             const msg::Attach& first, Origin origin, uint64_t round)
    : OpenJobRounds(context, scheduler, first, origin),
      broadcaster_(context),
      round_(round),
      commits_(context.spec.world_size),
      window_(context.spec, context.window) {
  leases_.reset(context.spec.world_size);
}

// ---- From workers ----

void ElasticRounds::on_departure(uint32_t worker, bool is_lost) {
  for (std::list<Applicant>* queue : {&arrivals_, &applicants_})
    queue->remove_if([&](const Applicant& each) { return each.worker == worker; });
  applying_.erase(worker);
  window_.forget(worker);
  affinity_.forget(worker);
  roster_.forget(worker, is_lost);
  told_.erase(worker);
  const auto slot = is_lost ? leases_.lose(worker) : leases_.release(worker);
  if (slot && is_lost) context().out.note(describe(*slot) + " will be repeated");
}

void ElasticRounds::on_turn_message(uint32_t worker, Message& message) {
  if (auto* commit = message.as<msg::Commit>()) return on_commit(worker, std::move(*commit));
  const std::optional<uint32_t> slot = leases_.held_by(worker);
  if (message.as<msg::Accept>() != nullptr) {
    context().tell(context().workers, worker, msg::Turn{.steps = scheduler().steps()});
    // The script's once-a-step work has no deadline.
    const bool is_timed = slot != 0U || task_ == Task::Validation;
    if (slot) leases_.accept(worker, is_timed ? std::optional(context().out.now()) : std::nullopt);
  } else if (message.as<msg::Computing>() != nullptr) {
    if (slot) leases_.accept(worker, context().out.now());
  } else if (const auto* news = message.as<msg::Delivered>()) {
    if (slot && leases_.at(*slot).is_committed && news->round == round_ &&
        news->attempt == leases_.at(*slot).attempt)
      deliver(worker);
  } else if (message.as<msg::GiveBack>() != nullptr) {
    leases_.give_back(worker);
    affinity_.forget(worker);
  } else {
    const auto* request = message.as<msg::Request>();
    expect(request != nullptr && !applying_.contains(worker), "a worker's message is out of turn");
    on_request(worker, *request);
  }
}

void ElasticRounds::on_request(uint32_t worker, const msg::Request& request) {
  expect(request.batching.size() <= limits::kNameBytes &&
             request.validation_batches <= limits::kValidationBatches,
         "a loader's description is too long");
  if (const auto slot = leases_.held_by(worker); slot && request.result && task_ != Task::Gradient)
    on_result(worker, *slot, *request.result);
  leases_.release(worker);
  applying_.insert(worker);
  affinity_.on_request(worker, request.load_us, context().out.now());
  arrivals_.push_back({worker,
                       {request.until, request.until_epoch, printable(request.batching),
                        request.validation_batches, request.has_after_step},
                       context().out.now()});
}

void ElasticRounds::on_commit(uint32_t worker, msg::Commit commit) {
  expect(commit.operation == Operation::Step && commit.slot < commits_.size(),
         "a commit is out of turn");
  if (commit.round != round_ || task_ != Task::Gradient || leases_.held_by(worker) != commit.slot)
    return;
  const LeaseTable::Slot& slot = leases_.at(commit.slot);
  if (commit.attempt != slot.attempt || slot.is_committed) return;
  check_commit(context().spec, context().placement, commit);
  check_report(context().spec, commit.report.get());
  leases_.commit(worker);
  is_announced_ = false;
  msg::Commit& kept = commits_[commit.slot];
  kept = std::move(commit);
  if (!kept.early) deliver(worker);
}

void ElasticRounds::deliver(uint32_t worker) {
  last_delivery_ = context().out.now();
  if (const auto since = leases_.at(leases_.held_by(worker).value_or(0)).computing_since)
    window_.on_slot(worker, seconds(last_delivery_ - *since));
  leases_.deliver(worker);
}

void ElasticRounds::on_result(uint32_t worker, uint32_t slot, const msg::TaskResult& result) {
  if (task_ == Task::Validation) {
    check_metrics(result.metrics);
    early_batches_[slot] = result.metrics;
    return leases_.deliver(worker);
  }
  check_report(context().spec, result.report.get());
  Progress progress = scheduler().progress();
  Progress reported = progress_from(*result.report);
  progress.groups = std::move(reported.groups);
  progress.group_of = std::move(reported.group_of);
  progress.states = std::move(reported.states);
  progress.owes_validation = progress.owes_after_step = false;
  progress.concluded = true;
  scheduler().amend(std::move(progress));
  begin_task(Task::Gradient, context().spec.world_size);
}

// ---- Finishing a step or a task ----

void ElasticRounds::give_turns() {
  try {
    if (task_ == Task::Validation) sum_validation();
    if (task_ == Task::Gradient && leases_.is_all_committed() && !scheduler().holds_back()) {
      if (!leases_.has_holder()) {
        decide_step();
      } else if (!std::exchange(is_announced_, true)) {
        msg::Decision guess = decide(context().spec, context().placement, commits_);
        guess.provisional = true;
        broadcaster_.announce(std::move(guess));
      }
    }
  } catch (const MismatchError& error) {
    return context().fail_with<MismatchError>(
        fmt::format("at step {}, {}", scheduler().steps(), error.what()));
  }
  fold();
  sort_arrivals();
  choose_task();
  give_leases();
}

// The last slots of a step are left to the step itself, which sums them in the same pass.
void ElasticRounds::fold() {
  if (task_ != Task::Gradient || context().window == 0 || leases_.free().empty()) return;
  std::vector<msg::Contribution> delivered;
  for (; leases_.is_delivered(folded_); ++folded_) {
    const msg::Commit& commit = commits_[folded_];
    delivered.push_back({.slot = folded_,
                         .attempt = commit.attempt,
                         .revisions = commit.revisions,
                         .present = commit.present});
  }
  if (delivered.empty()) return;
  auto split = split_by_shard(delivered, context().placement, context().shard_count());
  for (uint32_t shard = 0; shard < split.size(); ++shard)
    context().tell(context().shards, shard,
                   msg::Fold{.round = round_, .contributions = std::move(split[shard])});
}

void ElasticRounds::decide_step() {
  msg::Decision decided = decide(context().spec, context().placement, commits_);
  Progress progress = progress_from(*commits_.front().report);
  progress.skipped = !decided.skip.empty();
  progress.owes_validation = commits_.front().owes_validation;
  progress.owes_after_step = commits_.front().owes_after_step;
  decided.keep = scheduler().advance(decided, std::move(progress), true);
  broadcaster_.announce(std::move(decided));
  ++round_;
  window_.adapt();
  // Their wait since the last delivery was for a checkpoint, and the step may have been their last.
  const Duration held_back = context().out.now() - last_delivery_;
  context().step_time.on_held_back(seconds(held_back), context().out.now());
  for (Applicant& applicant : applicants_)
    applicant.since = std::min(applicant.since + held_back, context().out.now());
  begin_task(Task::Gradient, context().spec.world_size);
}

void ElasticRounds::sum_validation() {
  for (; early_batches_.contains(folded_); ++folded_)
    add_metrics(validation_, early_batches_.extract(folded_).mapped());
  if (folded_ < leases_.size()) return;
  Progress progress = scheduler().progress();
  progress.owes_validation = false;
  progress.validation = std::move(validation_);
  scheduler().amend(std::move(progress));
  begin_task(Task::Gradient, context().spec.world_size);
}

void ElasticRounds::begin_task(Task task, uint32_t size) {
  task_ = task;
  leases_.reset(size);
  folded_ = 0;
  validation_.clear();
  early_batches_.clear();
  told_.clear();
  arrivals_.splice(arrivals_.begin(), applicants_);
}

// ---- Leasing ----

void ElasticRounds::sort_arrivals() {
  for (Applicant& applicant : std::exchange(arrivals_, {})) {
    const std::optional<Task> task = task_for(applicant.loop);
    if (!task) {
      lease(applicant, std::nullopt);
    } else if (const auto other =
                   roster_.admit(applicant.worker, applicant.loop, scheduler().progress())) {
      turn_away(
          applicant.worker,
          MismatchError(context().out.labelled(fmt::format(
              "at step {}, the job's loader() takes {}, and that of {} takes {}. Give every "
              "worker the same data set and batch size. To change them, stop all workers "
              "and wait until the job is idle.",
              scheduler().steps(), *other, name(applicant.worker), applicant.loop.batching))));
    } else {
      applicant.task = *task;
      applicants_.push_back(std::move(applicant));
    }
  }
}

std::optional<wire::Task> ElasticRounds::task_for(const WorkerLoop& loop) const {
  const Progress& job = scheduler().progress();
  const bool is_running = loop.is_running(job);
  const bool is_between_steps = task_ != Task::Gradient || leases_.is_untouched();
  if (is_between_steps && (is_running || loop.has_just_ended(job))) {
    if (job.owes_validation && loop.validation_batches > 0) return Task::Validation;
    if (job.owes_after_step && loop.has_after_step && !is_running) return Task::AfterStep;
  }
  return is_running ? std::optional(Task::Gradient) : std::nullopt;
}

// Applicants differ only if their scripts do. A task that none of them can do is given up.
void ElasticRounds::choose_task() {
  if (applicants_.empty() || leases_.has_holder()) return;
  if (task_ == Task::Gradient && !leases_.is_untouched()) return;
  for (const Task task : {Task::Validation, Task::AfterStep, Task::Gradient}) {
    const auto first = std::find_if(applicants_.begin(), applicants_.end(),
                                    [&](const Applicant& each) { return each.task == task; });
    if (first == applicants_.end()) continue;
    const uint32_t size = task == Task::Gradient ? context().spec.world_size : first->task_size();
    if (task == task_ && size == leases_.size()) return;
    begin_task(task, size);
    return sort_arrivals();
  }
}

void ElasticRounds::give_leases() {
  const bool is_step = task_ == Task::Gradient;
  const size_t workers = context().workers.seated();
  const uint64_t window = !is_step                ? kBatchesAhead * workers
                          : context().window == 0 ? leases_.size()
                                                  : window_.size(workers);
  const SlotAffinity::Offer offer{leases_, is_step ? scheduler().steps() * leases_.size() : 0,
                                  std::min<uint64_t>(folded_ + window, leases_.size())};
  const Time now = context().out.now();
  for (const bool may_steal : {false, true}) {
    for (auto next = applicants_.begin(); next != applicants_.end() && !context().failure;) {
      const Applicant& applicant = *next++;
      if (applicant.task != task_ || (!is_step && applicant.task_size() != leases_.size()))
        continue;
      std::optional<uint32_t> slot;
      if (leases_.free().empty() || *leases_.free().begin() >= offer.limit) {
        slot = take_over();
        if (!slot) return;
      } else {
        slot = may_steal ? affinity_.slot_to_steal(applicant.worker, offer, window_, now)
                         : affinity_.own_slot(applicant.worker, offer);
        if (!slot) continue;
      }
      context().step_time.on_wait_for_others(seconds(now - applicant.since), std::nullopt, now);
      lease(applicant, slot);
      applicants_.erase(std::prev(next));
    }
  }
}

std::optional<uint32_t> ElasticRounds::take_over() {
  const Time now = context().out.now();
  if (now < next_overdue_check_) return std::nullopt;
  const auto overrun = leases_.release_overdue(now, timeout_of(context().spec));
  if (!overrun) {
    next_overdue_check_ = now + heartbeat_interval(context().spec) / 2;
    return std::nullopt;
  }
  context().alert(fmt::format("{} has had {} for {}, so another worker takes it over.",
                              name(overrun->holder), describe(overrun->slot),
                              format_duration(overrun->taken)));
  return overrun->slot;
}

void ElasticRounds::lease(const Applicant& applicant, std::optional<uint32_t> slot) {
  const uint32_t worker = applicant.worker;
  if (slot && leases_.at(*slot).losses >= kMostLosses) {
    return context().fail_with<DataError>(fmt::format(
        "{} has killed {} workers in a row, so the job stops there. Look at its batch, and at why "
        "those workers died.",
        describe(*slot), leases_.at(*slot).losses));
  }
  applying_.erase(worker);
  affinity_.on_lease(worker, context().out.now());
  msg::Lease lease;
  lease.round = round_;
  lease.step = scheduler().steps();
  if (slot) {
    lease.task = task_;
    lease.slot = *slot;
    lease.attempt = leases_.lease(*slot, worker);
    lease.position = affinity_.position(worker);
    lease.stride = affinity_.stride();
  }
  if (told_.insert(worker).second)
    lease.progress = std::make_unique<Progress>(scheduler().progress());
  context().tell(context().workers, worker, std::move(lease));
}

std::string ElasticRounds::describe(uint32_t slot) const {
  if (task_ == Task::AfterStep) return fmt::format("after_step({})", scheduler().steps());
  return fmt::format("{} {} of step {}", task_ == Task::Gradient ? "slot" : "validation batch",
                     slot, scheduler().steps());
}

std::string ElasticRounds::waiting_for() const {
  const bool is_step = task_ == Task::Gradient;
  const bool is_full =
      is_step && !leases_.free().empty() && *leases_.free().begin() - folded_ >= context().window;
  for (uint32_t i = 0; i < leases_.size() && !applicants_.empty(); ++i) {
    if (const auto& holder = leases_.at(i).holder) {
      return fmt::format("{} is alive and has not finished {} yet{}", name(*holder),
                         is_step ? fmt::format("slot {}", i) : describe(i),
                         is_full ? ", and the servers have no --memory for more slots" : "");
    }
  }
  return scheduler().waiting_for();
}

}  // namespace shardstep
