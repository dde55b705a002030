#include "server/coordinator/fixed_rounds.h"

#include <algorithm>

#include <fmt/format.h>

#include "server/protocol/decision.h"
#include "server/protocol/message_checks.h"

namespace shardstep {

FixedRounds::FixedRounds(CoordinatorContext& context, CheckpointScheduler& scheduler,
                         std::vector<Hyperparameters> first_groups, uint64_t round)
    : context_(context),
      scheduler_(scheduler),
      broadcaster_(context),
      first_groups_(std::move(first_groups)),
      round_(round),
      stateful_(!scheduler.progress().states.empty()) {}

void FixedRounds::on_worker_message(uint32_t worker, Message& message) {
  if (auto* commit = message.as<msg::Commit>()) {
    on_commit(worker, std::move(*commit));
  } else if (auto* report = message.as<msg::Report>()) {
    on_report(worker, report);
  } else if (const auto* request = message.as<msg::Checkpoint>()) {
    on_checkpoint(worker, *request);
  } else if (auto* share = message.as<msg::Snapshot>()) {
    expect(share->report && share->report->round == round_ && !commits_.contains(worker),
           "a snapshot is out of turn");
    on_report(worker, share->report.get());
    snapshots_.add(worker, std::move(*share));
  } else if (message.as<msg::Leave>() != nullptr && is_process_group(context_.spec)) {
    on_leave(worker);
  } else if (const auto* abort = message.as<msg::Abort>()) {
    on_abort(worker, *abort);
  } else {
    expect(false, "a worker sent a message that is not for a coordinator");
  }
}

void FixedRounds::on_commit(uint32_t rank, msg::Commit commit) {
  if (commit.round < round_) return;
  expect(commit.round == round_, "a commit is out of turn");
  if (departure_) return context_.fail(*departure_);
  check_commit(context_.spec, context_.placement, commit);
  on_report(rank, std::exchange(commit.report, nullptr).get());
  const Time now = context_.out.now();
  waited_seconds_ += static_cast<double>(commits_.size()) * seconds(now - last_commit_);
  last_commit_ = now;
  commits_.emplace(rank, std::move(commit));
  if (commits_.size() == context_.founders())
    context_.step_time.on_wait_for_others(std::exchange(waited_seconds_, 0), rank, now);
}

void FixedRounds::on_report(uint32_t rank, msg::Report* report) {
  check_report(context_.spec, report);
  if (report->round != round_) return;
  for (NamedState& state : report->states) state.rank = rank;
  stateful_ = stateful_ || report->withheld || !report->states.empty();
  withholds_state_ = withholds_state_ || report->withheld;
  reports_[rank] = std::move(*report);
  asked_.erase(rank);
  has_new_reports_ = true;
}

void FixedRounds::on_checkpoint(uint32_t rank, const msg::Checkpoint& request) {
  on_report(rank, request.report.get());
  if (departure_ && stateful_) return context_.fail(*departure_);
  if (request.digest == 0) return scheduler_.request_for(rank);
  snapshots_.request_checkpoint(rank, request.digest);
}

void FixedRounds::on_leave(uint32_t rank) {
  context_.tell(context_.workers, rank, msg::Closed{});
  context_.workers.vacate(rank);
  context_.stats.on_worker_gone(rank, false);
  closed_ = context_.workers.seated() == 0;
}

void FixedRounds::on_awaited_rank_gone(uint32_t rank, const std::string& waiter) {
  if (departure_ && departed_rank_ == rank)
    return context_.fail({departure_->code(), fmt::format("{} {}", departure_->what(), waiter)});
  context_.fail_with<PeerLostError>(
      fmt::format("rank {} has left. {}{}", rank, waiter, collectives_.last_call_of(rank)));
}

void FixedRounds::on_abort(uint32_t rank, const msg::Abort& abort) {
  const Error error = error_from_peer(abort.code, abort.text);
  const bool is_awaited =
      !commits_.empty() || (!reports_.empty() && stateful_ && scheduler_.holds_back());
  if (!abort.between_rounds || is_awaited) return context_.fail(error);
  // The others may still be receiving the last round's weights, and may need nothing more.
  if (!departure_) {
    departure_ = error;
    departed_rank_ = rank;
  }
  context_.tell(context_.workers, rank, to_failure(error));
  context_.workers.vacate(rank);
  if (context_.workers.seated() == 0) context_.fail(*departure_);
}

void FixedRounds::on_worker_lost(uint32_t worker, const std::string& what) {
  context_.stats.on_worker_gone(worker, true);
  context_.fail_with<PeerLostError>(
      is_process_group(context_.spec)
          ? fmt::format("rank {} {}{}", worker, what, collectives_.last_call_of(worker))
          : fmt::format("at step {}, rank {} {}", scheduler_.steps(), worker, what));
}

void FixedRounds::advance() {
  if (departure_ && snapshots_.is_awaited()) return context_.fail(*departure_);
  describe_version();
  scheduler_.save_if_due();
  if (commits_.size() < context_.founders() || scheduler_.holds_back() || !asked_.empty()) return;
  if (pause_ >= Pause::kAnnounced && scheduler_.is_savable() &&
      commits_.begin()->second.operation != Operation::Close) {
    pause_ = Pause::kReached;
    return;
  }
  try {
    decide_round();
  } catch (const MismatchError& error) {
    context_.fail_with<MismatchError>(
        fmt::format("at step {}, {}", scheduler_.steps(), error.what()));
  }
  scheduler_.save_if_due();
}

// A script steps its scheduler after its optimizer, so what goes with a version is known only at
// the script's next call. A rank that has made one is waiting in it, and its state stands still.
void FixedRounds::describe_version() {
  if (reports_.empty()) return;
  if (stateful_ && reports_.size() < context_.founders()) {
    // Ranks that wait in backward for one that is in checkpoint() would never make that call.
    if (steps_on_workers(context_.spec) && scheduler_.holds_back()) {
      for (const auto& [rank, peer] : context_.workers.by_seat()) {
        if (!reports_.contains(rank)) ask_for_report(rank);
      }
    }
    return scheduler_.doubt_description();
  }
  if (withholds_state_ && !has_all_state()) return scheduler_.doubt_description();
  if (std::exchange(has_new_reports_, false)) scheduler_.describe(merged_reports());
}

bool FixedRounds::has_all_state() {
  const bool closing = commits_.size() == context_.founders() &&
                       std::all_of(commits_.begin(), commits_.end(), [](const auto& entry) {
                         return entry.second.operation == Operation::Close;
                       });
  bool complete = true;
  for (const auto& [rank, report] : reports_) {
    if (!report.withheld) continue;
    complete = false;
    if (closing || scheduler_.holds_back()) ask_for_report(rank);
  }
  return complete;
}

void FixedRounds::ask_for_report(uint32_t rank) {
  if (asked_.insert(rank).second)
    context_.tell(context_.workers, rank, msg::AskReport{.round = round_});
}

Progress FixedRounds::merged_reports() const {
  // A rank that has joined no longer steps its scheduler.
  const auto active = std::find_if(reports_.begin(), reports_.end(), [&](const auto& entry) {
    const auto commit = commits_.find(entry.first);
    return commit == commits_.end() || commit->second.operation < Operation::Join;
  });
  const msg::Report& lead = (active == reports_.end() ? reports_.begin() : active)->second;
  Progress progress{.groups = lead.groups,
                    .first_groups = first_groups_,
                    .group_of = lead.group_of,
                    .scheduled = lead.scheduled,
                    .host_sizes = context_.host_sizes};
  if (!stateful_) return progress;
  for (const auto& [rank, report] : reports_) {
    progress.states.insert(progress.states.end(), report.states.begin(), report.states.end());
  }
  return progress;
}

void FixedRounds::decide_round() {
  Progress next = merged_reports();
  next.states.clear();
  std::vector<msg::Commit> commits;
  for (auto& [rank, commit] : std::exchange(commits_, {})) commits.push_back(std::move(commit));
  reports_.clear();
  msg::Decision decision = decide(context_.spec, context_.placement, commits);
  if (!reduces(context_.spec))
    use_host_sums(context_.placement, context_.host_sizes, commits, decision);
  context_.step_time.on_held_back(seconds(context_.out.now() - last_commit_), context_.out.now());
  ++round_;
  if (decision.operation == Operation::Close) {
    closed_ = true;
    return;
  }
  if (makes_version(decision.operation)) {
    decision.keep = scheduler_.advance(decision, std::move(next), !stateful_);
    snapshots_.outdate();
  }
  if (pause_ != Pause::kNone) {
    pause_ = Pause::kAnnounced;
    decision.is_moving = true;
    if (withholds_state()) scheduler_.make_due();
  }
  decision.wants_snapshot = steps_on_workers(context_.spec) && scheduler_.is_due();
  if (decision.operation == Operation::Step && decision.contributions.front().slot != 0) {
    context_.tell(context_.workers, decision.contributions.front().slot,
                  msg::SendBuffers{.round = decision.round});
  }
  broadcaster_.announce(std::move(decision));
}

std::string FixedRounds::waiting_for() const {
  if (std::string text = collectives_.waiting_for(); !text.empty()) return text;
  std::vector<uint32_t> late;
  for (uint32_t rank = 0; rank < context_.founders(); ++rank) {
    if (!reports_.contains(rank)) late.push_back(rank);
  }
  if (reports_.empty() || late.empty() || (commits_.empty() && !stateful_)) {
    return scheduler_.waiting_for();
  }
  return fmt::format("{} {} alive and {} not called {} yet", list_ranks(late),
                     late.size() == 1 ? "is" : "are", late.size() == 1 ? "has" : "have",
                     commits_.empty() ? "checkpoint() or step(), which tell registered state,"
                                      : call_name(commits_.begin()->second.operation));
}

}  // namespace shardstep
