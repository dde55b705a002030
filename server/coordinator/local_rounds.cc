#include "server/coordinator/local_rounds.h"

#include <algorithm>

#include <fmt/format.h>

#include "common/job/fragments.h"
#include "server/protocol/decision.h"
#include "server/protocol/message_checks.h"

namespace shardstep {
namespace {

Duration grace_of(const JobSpec& spec) { return std::chrono::milliseconds(spec.grace_ms); }

}  // namespace

LocalRounds::LocalRounds(CoordinatorContext& context, CheckpointScheduler& scheduler,
                         const msg::Attach& first, Origin origin, uint64_t round)
    : OpenJobRounds(context, scheduler, first, origin),
      broadcaster_(context),
      first_round_(round),
      round_(round),
      due_at_(next_round_due(context.spec, scheduler.steps())) {}

// ---- From workers ----

void LocalRounds::on_departure(uint32_t worker, bool /*is_lost*/) {
  participants_.erase(worker);
  applicants_.erase(worker);
  if (find(State::kCommitted) || find(State::kDelivered)) return;
  opened_at_.reset();
  grace_from_.reset();
}

void LocalRounds::on_turn_message(uint32_t worker, Message& message) {
  const auto found = participants_.find(worker);
  const bool is_known = found != participants_.end();
  const State state = is_known ? found->second.state : State::kLate;
  // A commit that is late, or that has come before, changes nothing.
  if (is_known && state != State::kWorking && message.as<msg::Commit>() != nullptr) return;
  expect(!applicants_.contains(worker) && state != State::kDelivered,
         "a worker's message is out of turn");
  if (message.as<msg::Delivered>() != nullptr) {
    expect(is_known && (state == State::kCommitted || state == State::kLate),
           "a delivery is out of turn");
    if (state == State::kLate) return void(applicants_.insert(worker));
    found->second.state = State::kDelivered;
    return;
  }
  expect(state != State::kCommitted, "a worker's message is out of turn");
  if (message.as<msg::Request>() != nullptr) return void(applicants_.insert(worker));
  expect(is_known, "a worker's message came before its lease");
  if (auto* commit = message.as<msg::Commit>()) return on_commit(found->second, std::move(*commit));
  expect(message.as<msg::NextTurn>() != nullptr, "a worker's message is out of turn");
  found->second.state = State::kFinished;
  found->second.awaits_end = true;
}

void LocalRounds::on_commit(Participant& participant, msg::Commit commit) {
  const JobSpec& spec = context().spec;
  expect(commit.operation == Operation::Step && commit.round == round_ &&
             commit.attempt == participant.attempt && commit.work > 0 && commit.step <= due_at_,
         "a commit is out of turn");
  check_commit(spec, context().placement, commit);
  const std::vector<Chunk>& chunks = context().placement.chunks();
  for (size_t i = 0; i < chunks.size(); ++i) {
    const bool is_due = chunks[i].fragment == fragment_due_at(spec, due_at_) &&
                        spec.tensors[chunks[i].segments[0].tensor].kind != TensorKind::Frozen;
    expect((commit.revisions[i] != 0) == is_due, "a commit is not of the round's fragment");
  }
  opened_at_ = opened_at_.value_or(context().out.now());
  if (!commit.closing) grace_from_ = grace_from_.value_or(context().out.now());
  launched_ = std::max(launched_, commit.launched);
  participant.state = State::kCommitted;
  participant.commit = std::move(commit);
}

// ---- Leases ----

void LocalRounds::take_on(uint32_t worker) {
  if (!participants_.contains(worker)) {
    const std::optional<uint32_t> slot = free_slot(worker);
    if (!slot) {
      const bool lacks_memory = context().window < context().spec.world_size;
      return turn_away(
          worker,
          UnavailableError(context().out.labelled(fmt::format(
              "it has {} workers, and no room for {}. {}", participants_.size(), name(worker),
              lacks_memory ? "Give the servers more --memory, or use more fragments."
                           : "Give every worker a higher slots=."))));
    }
    participants_[worker] = {.state = State::kLate, .slot = *slot};
  }
  // Workers that close take their last rounds ahead of the job's clock.
  if (!find(State::kWorking) && !find(State::kCommitted) && !find(State::kDelivered))
    due_at_ = next_round_due(context().spec, scheduler().steps());
  Participant& participant = participants_.at(worker);
  if (participant.state != State::kFinished) participant.state = State::kWorking;
  participant.is_behind = round_ != first_round_;
  lease(worker, false);
}

// A worker gets the slot of its rank if it can, so that the order of the sum is not up to chance.
std::optional<uint32_t> LocalRounds::free_slot(uint32_t worker) const {
  const uint32_t slots = context().spec.world_size;
  if (participants_.size() >= std::min(slots, context().window)) return std::nullopt;
  std::set<uint32_t> taken;
  for (const auto& [seat, participant] : participants_) taken.insert(participant.slot);
  uint32_t slot = context().stats.rank_of(worker) % slots;
  while (taken.contains(slot)) slot = (slot + 1) % slots;
  return slot;
}

void LocalRounds::lease(uint32_t worker, bool counted) {
  Participant& participant = participants_.at(worker);
  participant.is_hurried = false;
  msg::Lease lease;
  lease.round = round_;
  lease.step = scheduler().steps();
  lease.slot = participant.slot;
  lease.attempt = participant.attempt = ++attempts_;
  lease.due_at = due_at_;
  lease.counted = counted;
  context().tell(context().workers, worker, std::move(lease));
}

// ---- Rounds ----

void LocalRounds::give_turns() {
  for (const uint32_t worker : std::exchange(applicants_, {})) take_on(worker);
  if (opened_at_ && !waits() && !scheduler().holds_back()) decide_round();
  release_finished();
}

bool LocalRounds::waits() {
  const Duration grace = grace_of(context().spec);
  const Duration waited = grace_from_ ? context().out.now() - *grace_from_ : Duration();
  for (auto& [worker, participant] : participants_) {
    if (!grace_from_ || participant.state != State::kWorking || participant.is_hurried) continue;
    participant.is_hurried = participant.is_behind || waited >= grace / 2;
    if (participant.is_hurried)
      context().tell(context().workers, worker, msg::Hurry{.round = round_});
  }
  return find(State::kCommitted) || (find(State::kWorking) && waited < grace) ||
         lacks_launched_workers();
}

bool LocalRounds::lacks_launched_workers() const {
  return round_ == first_round_ && participants_.size() < launched_ && opened_at_ &&
         context().out.now() - *opened_at_ < grace_of(context().spec);
}

void LocalRounds::decide_round() {
  const JobSpec& spec = context().spec;
  msg::Decision decision;
  decision.round = round_;
  decision.group_of = outer_group_of(spec);
  Progress progress =
      progress_from({.groups = {outer_settings(spec)}, .group_of = decision.group_of});
  std::map<uint32_t, const msg::Commit*> commits;  // By slot.
  double work = 0;
  bool is_last = true;
  for (auto& [worker, participant] : participants_) {
    if (participant.state == State::kWorking) {
      participant.state = State::kLate;
      context().alert(
          fmt::format("{} has not finished a step in time, so the round of step {} goes on without "
                      "it. grace is {}.",
                      name(worker), due_at_, format_duration(grace_of(spec))));
    }
    if (participant.state != State::kDelivered) continue;
    commits[participant.slot] = &participant.commit;
    work += static_cast<double>(participant.commit.work);
    is_last = is_last && participant.commit.closing;
    progress.steps = std::max(progress.steps, participant.commit.step);
  }
  // The steps since the last whole round are only averaged: no training follows that could make up
  // for a full stride of momentum.
  decision.groups = {is_last ? Hyperparameters{.lr = 1} : outer_settings(spec)};
  const auto count = static_cast<double>(commits.size());
  decision.slot_scale = static_cast<float>(1 / count);
  for (const auto& [slot, commit] : commits) {
    add_contribution(context().placement, slot, *commit, decision).weight =
        static_cast<float>(count * static_cast<double>(commit->work) / work);
  }
  decision.keep = scheduler().advance(decision, std::move(progress), true);
  broadcaster_.announce(std::move(decision));

  ++round_;
  due_at_ = next_round_due(spec, due_at_);
  opened_at_.reset();
  grace_from_.reset();
  for (auto& [worker, participant] : participants_) {
    if (participant.state != State::kDelivered) continue;
    participant = {.slot = participant.slot};
    lease(worker, true);
  }
}

void LocalRounds::release_finished() {
  const auto has_finished = [](const auto& entry) {
    return entry.second.state == State::kFinished;
  };
  if (participants_.size() < context().workers.seated() ||
      !std::all_of(participants_.begin(), participants_.end(), has_finished)) {
    return;
  }
  for (auto& [worker, participant] : participants_) {
    if (std::exchange(participant.awaits_end, false))
      context().tell(context().workers, worker, msg::Turn{.steps = scheduler().steps()});
  }
}

std::optional<uint32_t> LocalRounds::find(State state) const {
  for (const auto& [worker, participant] : participants_) {
    if (participant.state == state) return worker;
  }
  return std::nullopt;
}

std::string LocalRounds::waiting_for() const {
  if (const auto worker = find(State::kCommitted))
    return fmt::format("the push of {} is still on its way", name(*worker));
  if (lacks_launched_workers())
    return fmt::format("only {} of the {} workers that were launched have arrived",
                       participants_.size(), launched_);
  if (const auto worker = find(State::kWorking); worker && opened_at_)
    return fmt::format("{} is alive and has not reached step {} yet", name(*worker), due_at_);
  for (const State state : {State::kWorking, State::kLate}) {
    if (const auto worker = find(state); worker && find(State::kFinished))
      return name(*worker) + " is alive and has not called close() yet";
  }
  return scheduler().waiting_for();
}

}  // namespace shardstep
