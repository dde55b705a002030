#include "server/coordinator/async_rounds.h"

#include <algorithm>

#include <fmt/format.h>

#include "server/protocol/decision.h"
#include "server/protocol/message_checks.h"

namespace shardstep {
namespace {

/// How long others wait for a lost worker to come back and finish its turn.
constexpr Duration kTurnGrace = std::chrono::seconds(5);

}  // namespace

void AsyncRounds::on_shard_message(uint32_t /*shard*/, Message& /*message*/) {
  expect(false, "a shard sent a message that is not for a coordinator");
}

void AsyncRounds::on_arrival(uint32_t worker, msg::Started& started) {
  forget_the_lost();
  const auto pusher = pushers_.find(identity(worker));
  if (pusher == pushers_.end()) return;
  pusher->second.lost_at.reset();
  started.known = true;
  started.has_turn = context().spec.max_staleness < 0 || turns_.contains(pusher->first);
}

void AsyncRounds::on_departure(uint32_t worker, bool is_lost) {
  std::erase(waiting_, worker);
  joining_.erase(worker);
  if (const auto pusher = pushers_.find(identity(worker)); is_lost && pusher != pushers_.end()) {
    pusher->second.lost_at = context().out.now();
  } else {
    pushers_.erase(identity(worker));
    turns_.erase(identity(worker));
  }
  if (context().workers.seated() == 1)
    context().out.note("staleness so far: " + describe(staleness_));
}

void AsyncRounds::forget_the_lost() {
  std::erase_if(pushers_, [&](const auto& entry) {
    const std::optional<Time>& lost_at = entry.second.lost_at;
    if (!lost_at) return false;
    const Duration away = context().out.now() - *lost_at;
    if (away > std::min(kTurnGrace, timeout_of(context().spec))) turns_.erase(entry.first);
    return away > timeout_of(context().spec);
  });
}

void AsyncRounds::on_turn_message(uint32_t worker, Message& message) {
  const auto* request = message.as<msg::NextTurn>();
  expect(request != nullptr && !joining_.contains(worker) &&
             std::find(waiting_.begin(), waiting_.end(), worker) == waiting_.end(),
         "a worker's message is out of turn");
  Pusher& pusher = pushers_[identity(worker)];
  if (request->commit && request->commit->round > pusher.last_push) {
    count(*request->commit, request->staleness);
    pusher.last_push = request->commit->round;
  }
  turns_.erase(identity(worker));
  if (request->joining) {
    joining_.insert(worker);
  } else {
    waiting_.push_back(worker);
  }
}

void AsyncRounds::count(const msg::Commit& commit, uint32_t staleness) {
  expect(commit.operation == Operation::Step, "a commit is out of turn");
  check_commit(context().spec, context().placement, commit);
  check_report(context().spec, commit.report.get());
  scheduler().advance(decide(context().spec, context().placement, {&commit, 1}),
                      progress_from(*commit.report), true);
  // It is the worker's word, and the table must stay small whatever that is.
  constexpr uint32_t kMostCounted = 1U << 16U;
  ++staleness_[std::min(staleness, kMostCounted)];
}

void AsyncRounds::on_checkpoint(const msg::Report& report) {
  scheduler().describe(progress_from(report));
}

bool AsyncRounds::has_room() const {
  const int64_t bound = context().spec.max_staleness;
  return static_cast<int64_t>(turns_.size()) <= bound &&
         std::all_of(turns_.begin(), turns_.end(),
                     [&](const auto& turn) { return turn.second < bound; });
}

void AsyncRounds::give_turns() {
  forget_the_lost();
  const msg::Turn turn{.steps = scheduler().steps()};
  for (; !waiting_.empty(); waiting_.pop_front()) {
    if (context().spec.max_staleness >= 0) {
      if (!has_room()) break;
      for (auto& [other, overlaps] : turns_) ++overlaps;
      turns_.emplace(identity(waiting_.front()), turns_.size());
    }
    context().tell(context().workers, waiting_.front(), turn);
  }
  if (joining_.size() < context().workers.seated()) return;
  for (const uint32_t worker : std::exchange(joining_, {}))
    context().tell(context().workers, worker, turn);
}

std::string AsyncRounds::waiting_for() const {
  const auto slowest =
      std::max_element(turns_.begin(), turns_.end(),
                       [](const auto& a, const auto& b) { return a.second < b.second; });
  for (const auto& [worker, peer] : context().workers.by_seat()) {
    if (!waiting_.empty() && slowest != turns_.end() && identity(worker) == slowest->first) {
      return fmt::format("{} is alive and has not called step() yet, and max_staleness is {}",
                         name(worker), context().spec.max_staleness);
    }
    if (waiting_.empty() && !joining_.empty() && !joining_.contains(worker)) {
      return name(worker) + " is alive and has not called join() or close() yet";
    }
  }
  return scheduler().waiting_for();
}

}  // namespace shardstep
