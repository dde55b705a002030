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
      slots_(context.spec.world_size) {}

ElasticRounds::Slot* ElasticRounds::held_by(uint32_t worker) {
  const auto slot = std::find_if(slots_.begin(), slots_.end(),
                                 [&](const Slot& each) { return each.holder == worker; });
  return slot == slots_.end() ? nullptr : &*slot;
}

ElasticRounds::Slot* ElasticRounds::release(uint32_t worker) {
  Slot* slot = held_by(worker);
  if (slot != nullptr) slot->holder.reset();
  return slot;
}

void ElasticRounds::on_departure(uint32_t worker, bool is_lost) {
  std::erase_if(applicants_, [&](const Applicant& each) { return each.worker == worker; });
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
  if (message.as<msg::GiveBack>() != nullptr) {
    if (Slot* slot = release(worker)) slot->given_back_by = worker;
    return;
  }
  const auto* request = message.as<msg::Request>();
  const auto is_own = [&](const Applicant& each) { return each.worker == worker; };
  expect(request != nullptr && std::none_of(applicants_.begin(), applicants_.end(), is_own),
         "a worker's message is out of turn");
  expect(request->batching.size() <= limits::kNameBytes, "a loader's description is too long");
  release(worker);
  applicants_.push_back({worker, request->until, printable(request->batching)});
}

void ElasticRounds::on_commit(uint32_t worker, msg::Commit commit) {
  expect(commit.operation == Operation::Step && commit.slot < slots_.size(),
         "a commit is out of turn");
  Slot& slot = slots_[commit.slot];
  if (commit.round != round_ || commit.attempt != slot.attempt || slot.holder != worker) return;
  check_commit(context().spec, context().placement, commit);
  check_report(context().spec, commit.report.get());
  slot.holder.reset();
  slot.commit = std::move(commit);
  ++committed_;
}

void ElasticRounds::give_turns() {
  if (committed_ == slots_.size() && !scheduler().holds_back()) {
    try {
      decide_step();
    } catch (const MismatchError& error) {
      return context().fail_with<MismatchError>(
          fmt::format("at step {}, {}", scheduler().steps(), error.what()));
    }
  }
  bool has_slots = true;
  for (const Applicant& applicant : std::exchange(applicants_, {})) {
    std::optional<uint32_t> slot;
    if (scheduler().steps() < applicant.until) {
      if (!admit_batching(applicant)) continue;
      if (has_slots) slot = slot_to_lease();
      has_slots = slot.has_value();
      if (!has_slots) {
        applicants_.push_back(applicant);
        continue;
      }
    }
    lease(applicant.worker, slot);
  }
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
  std::vector<msg::Commit> commits;
  commits.reserve(slots_.size());
  for (Slot& slot : slots_)
    commits.push_back(std::exchange(slot, {}).commit.value_or(msg::Commit()));
  committed_ = 0;
  msg::Decision decision = decide(context().spec, context().placement, commits);
  Progress progress = progress_from(*commits.front().report);
  progress.skipped = !decision.skip.empty();
  decision.keep = scheduler().advance(decision, std::move(progress), true);
  broadcaster_.announce(decision);
  ++round_;
}

std::optional<uint32_t> ElasticRounds::slot_to_lease() {
  for (uint32_t i = 0; i < slots_.size(); ++i) {
    if (slots_[i].holder || slots_[i].commit) continue;
    if (slots_[i].losses < kMostLosses) return i;
    context().fail_with<DataError>(fmt::format(
        "slot {} of step {} has killed {} workers in a row, so the job stops there. Look at that "
        "slot's batch, and at why those workers died.",
        i, scheduler().steps(), slots_[i].losses));
    return std::nullopt;
  }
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
    return i;
  }
  return std::nullopt;
}

void ElasticRounds::lease(uint32_t worker, std::optional<uint32_t> slot) {
  msg::Lease lease;
  lease.round = round_;
  lease.step = scheduler().steps();
  if (slot) {
    lease.slot = *slot;
    lease.attempt = ++slots_[*slot].attempt;
    slots_[*slot].holder = worker;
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
  for (size_t i = 0; i < slots_.size() && !applicants_.empty(); ++i) {
    if (const auto& holder = slots_[i].holder) {
      return fmt::format("{} is alive and has not finished slot {} yet", name(*holder), i);
    }
  }
  return scheduler().waiting_for();
}

}  // namespace shardstep
