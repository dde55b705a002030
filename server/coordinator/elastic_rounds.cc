#include "server/coordinator/elastic_rounds.h"

#include <algorithm>

#include <fmt/format.h>

#include "server/protocol/decision.h"
#include "server/protocol/message_checks.h"

namespace shardstep {
namespace {

/// Bad luck seldom takes this many workers in a row from one slot of one step.
constexpr uint32_t kMostLosses = 5;

}  // namespace

ElasticRounds::ElasticRounds(CoordinatorContext& context, CheckpointScheduler& scheduler,
                             const msg::Attach& first, Origin origin, uint64_t round)
    : OpenJobRounds(context, scheduler, first, origin),
      broadcaster_(context),
      round_(round),
      commits_(context.spec.world_size),
      window_(context.spec, context.window) {
  free_all();
}

void ElasticRounds::free_all() {
  slots_.assign(context().spec.world_size, {});
  for (uint32_t slot = 0; slot < slots_.size(); ++slot) free_.insert(free_.end(), slot);
  committed_ = folded_ = 0;
  is_announced_ = false;
}

ElasticRounds::Slot* ElasticRounds::held_by(uint32_t worker) {
  const auto held = held_.find(worker);
  return held == held_.end() ? nullptr : &slots_[held->second];
}

ElasticRounds::Slot* ElasticRounds::release(uint32_t worker) {
  Slot* slot = held_by(worker);
  if (slot == nullptr) return nullptr;
  free_.insert(held_.extract(worker).mapped());
  slot->holder.reset();
  if (std::exchange(slot->is_committed, false)) --committed_;
  is_announced_ = false;
  return slot;
}

void ElasticRounds::on_departure(uint32_t worker, bool is_lost) {
  for (std::deque<Applicant>* queue : {&arrivals_, &applicants_})
    std::erase_if(*queue, [&](const Applicant& each) { return each.worker == worker; });
  applying_.erase(worker);
  window_.forget(worker);
  told_.erase(worker);
  if (auto loader = loaders_.extract(worker); loader && is_lost) {
    lost_loader_ = std::move(loader.mapped());
  }
  for (Slot& slot : slots_) {
    if (is_lost && slot.given_back_by == worker && slot.holder != worker) ++slot.losses;
  }
  if (Slot* slot = release(worker); slot != nullptr && is_lost) {
    // When many die at once, a slot passes through several that are dead already.
    if (slot->accepted) ++slot->losses;
    context().out.note(fmt::format("slot {} of step {} will be repeated", slot - slots_.data(),
                                   scheduler().steps()));
  }
}

void ElasticRounds::on_turn_message(uint32_t worker, Message& message) {
  if (auto* commit = message.as<msg::Commit>()) return on_commit(worker, std::move(*commit));
  if (const bool accepts = message.as<msg::Accept>() != nullptr;
      accepts || message.as<msg::Computing>() != nullptr) {
    if (accepts) context().tell(context().workers, worker, msg::Turn{.steps = scheduler().steps()});
    Slot* slot = held_by(worker);
    if (slot == nullptr) return;
    slot->accepted = true;
    if (!accepts || slot != slots_.data()) slot->computing_since = context().out.now();
    return;
  }
  if (const auto* news = message.as<msg::Delivered>()) {
    const Slot* slot = held_by(worker);
    if (slot != nullptr && slot->is_committed && news->round == round_ &&
        news->attempt == slot->attempt)
      deliver(worker);
    return;
  }
  if (message.as<msg::GiveBack>() != nullptr) {
    if (Slot* slot = release(worker)) slot->given_back_by = worker;
    return;
  }
  const auto* request = message.as<msg::Request>();
  expect(request != nullptr && !applying_.contains(worker), "a worker's message is out of turn");
  expect(request->batching.size() <= limits::kNameBytes, "a loader's description is too long");
  release(worker);
  applying_.insert(worker);
  arrivals_.push_back({worker, request->until, printable(request->batching), context().out.now()});
}

void ElasticRounds::on_commit(uint32_t worker, msg::Commit commit) {
  expect(commit.operation == Operation::Step && commit.slot < slots_.size(),
         "a commit is out of turn");
  Slot& slot = slots_[commit.slot];
  if (commit.round != round_ || commit.attempt != slot.attempt || slot.holder != worker ||
      slot.is_committed) {
    return;
  }
  check_commit(context().spec, context().placement, commit);
  check_report(context().spec, commit.report.get());
  slot.is_committed = true;
  msg::Commit& kept = commits_[commit.slot];
  kept = std::move(commit);
  ++committed_;
  if (!kept.early) deliver(worker);
}

void ElasticRounds::deliver(uint32_t worker) {
  Slot& slot = slots_[held_.extract(worker).mapped()];
  slot.holder.reset();
  last_delivery_ = context().out.now();
  if (slot.computing_since)
    window_.on_slot(worker, seconds(last_delivery_ - *slot.computing_since));
}

void ElasticRounds::give_turns() {
  if (committed_ == slots_.size() && !scheduler().holds_back()) {
    try {
      if (held_.empty()) {
        decide_step();
      } else if (!std::exchange(is_announced_, true)) {
        msg::Decision guess = decide(context().spec, context().placement, commits_);
        guess.provisional = true;
        broadcaster_.announce(std::move(guess));
      }
    } catch (const MismatchError& error) {
      return context().fail_with<MismatchError>(
          fmt::format("at step {}, {}", scheduler().steps(), error.what()));
    }
  }
  fold();
  sort_arrivals();
  while (!applicants_.empty()) {
    const std::optional<uint32_t> slot = slot_to_lease();
    if (!slot) break;
    const Applicant& next = applicants_.front();
    const Time now = context().out.now();
    context().step_time.on_wait_for_others(seconds(now - next.since), std::nullopt, now);
    lease(next.worker, slot);
    applicants_.pop_front();
  }
}

void ElasticRounds::sort_arrivals() {
  for (Applicant& applicant : std::exchange(arrivals_, {})) {
    if (scheduler().steps() >= applicant.until) {
      lease(applicant.worker, std::nullopt);
    } else if (admit_batching(applicant)) {
      applicants_.push_back(std::move(applicant));
    }
  }
}

// The last slots of a step are left to the step itself, which sums them in the same pass.
void ElasticRounds::fold() {
  if (context().window == 0 || free_.empty()) return;
  std::vector<msg::Contribution> delivered;
  for (; slots_[folded_].is_committed && !slots_[folded_].holder; ++folded_) {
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

bool ElasticRounds::admit_batching(const Applicant& applicant) {
  const auto is_running = [&](const Applicant& loader) {
    return scheduler().steps() < loader.until;
  };
  // A worker that leaves a running loader for another does so on purpose, and the rest will follow.
  const auto own = loaders_.find(applicant.worker);
  const bool is_newcomer = own == loaders_.end() || !is_running(own->second);
  if (is_newcomer && !applicant.batching.empty()) {
    const Applicant* other = nullptr;
    for (const auto& [seat, loader] : loaders_) {
      if (!is_running(loader) || loader.batching.empty()) continue;
      other = &loader;
      if (loader.batching == applicant.batching) break;
    }
    if (other == nullptr && lost_loader_ && is_running(*lost_loader_)) other = &*lost_loader_;
    if (other != nullptr && !other->batching.empty() && other->batching != applicant.batching) {
      turn_away(
          applicant.worker,
          MismatchError(context().out.labelled(fmt::format(
              "at step {}, the job's loader() takes {}, and that of {} takes {}. Give every "
              "worker the same data set and batch size. To change them, stop all workers "
              "and wait until the job is idle.",
              scheduler().steps(), other->batching, name(applicant.worker), applicant.batching))));
      return false;
    }
  }
  loaders_[applicant.worker] = applicant;
  lost_loader_.reset();
  return true;
}

void ElasticRounds::decide_step() {
  msg::Decision decided = decide(context().spec, context().placement, commits_);
  Progress progress = progress_from(*commits_.front().report);
  progress.skipped = !decided.skip.empty();
  decided.keep = scheduler().advance(decided, std::move(progress), true);
  broadcaster_.announce(std::move(decided));
  ++round_;
  free_all();
  window_.adapt();
  // Their wait since the last delivery was for a checkpoint, and the step may have been their last.
  const Duration held_back = context().out.now() - last_delivery_;
  context().step_time.on_held_back(seconds(held_back), context().out.now());
  for (; !applicants_.empty(); applicants_.pop_back()) {
    applicants_.back().since = std::min(applicants_.back().since + held_back, context().out.now());
    arrivals_.push_front(std::move(applicants_.back()));
  }
}

std::optional<uint32_t> ElasticRounds::slot_to_lease() {
  const uint64_t window =
      context().window == 0 ? slots_.size() : window_.size(context().workers.seated());
  if (!free_.empty() && *free_.begin() < folded_ + window) {
    const uint32_t i = *free_.begin();
    if (slots_[i].losses < kMostLosses) return i;
    context().fail_with<DataError>(fmt::format(
        "slot {} of step {} has killed {} workers in a row, so the job stops there. Look at that "
        "slot's batch, and at why those workers died.",
        i, scheduler().steps(), slots_[i].losses));
    return std::nullopt;
  }
  if (context().out.now() < next_overdue_check_) return std::nullopt;
  // The time allowed doubles, so that a slot which is slow for everybody is finished in the end.
  for (uint32_t i = 0; i < slots_.size(); ++i) {
    Slot& slot = slots_[i];
    const Duration taken = context().out.now() - slot.computing_since.value_or(context().out.now());
    if (!slot.holder ||
        taken / (int64_t{1} << std::min(slot.overruns, 32U)) <= timeout_of(context().spec))
      continue;
    context().alert(
        fmt::format("{} has had slot {} of step {} for {}, so another worker takes it over.",
                    name(*slot.holder), i, scheduler().steps(), format_duration(taken)));
    ++slot.overruns;
    release(*slot.holder);
    return i;
  }
  next_overdue_check_ = context().out.now() + heartbeat_interval(context().spec) / 2;
  return std::nullopt;
}

void ElasticRounds::lease(uint32_t worker, std::optional<uint32_t> slot) {
  applying_.erase(worker);
  msg::Lease lease;
  lease.round = round_;
  lease.step = scheduler().steps();
  if (slot) {
    lease.slot = *slot;
    lease.attempt = ++slots_[*slot].attempt;
    slots_[*slot].holder = worker;
    held_[worker] = *slot;
    free_.erase(*slot);
    slots_[*slot].accepted = false;
    slots_[*slot].computing_since.reset();
  }
  if (const auto [told, is_new] = told_.try_emplace(worker, round_);
      is_new || told->second != round_) {
    told->second = round_;
    lease.progress = std::make_unique<Progress>(scheduler().progress());
  }
  context().tell(context().workers, worker, std::move(lease));
}

std::string ElasticRounds::waiting_for() const {
  const bool is_full = !free_.empty() && *free_.begin() - folded_ >= context().window;
  for (size_t i = 0; i < slots_.size() && !applicants_.empty(); ++i) {
    if (const auto& holder = slots_[i].holder) {
      return fmt::format("{} is alive and has not finished slot {} yet{}", name(*holder), i,
                         is_full ? ", and the servers have no --memory for more slots" : "");
    }
  }
  return scheduler().waiting_for();
}

}  // namespace shardstep
