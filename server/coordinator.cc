#include "server/coordinator.h"

#include <cmath>

#include <fmt/format.h>

#include "common/text.h"
#include "server/decision.h"

namespace shardstep {

Coordinator::Coordinator(JobKey key, JobSpec job, uint32_t first_rank, Effects& effects)
    : JobRole(key, std::move(job), effects),
      placement_(spec()),
      first_rank_(first_rank),
      workers_(spec().world_size),
      shards_(spec().addresses.size()) {}

std::optional<std::string> Coordinator::objection_to(const msg::Attach& request) const {
  if (phase_ != Phase::kGathering) {
    return fmt::format(
        "it is already running with {} workers, so rank {} is taken. Give this run another job "
        "name, or wait for that one to end.",
        spec().world_size, request.rank);
  }
  if (auto difference = first_difference(spec(), first_rank_, *request.spec, request.rank)) {
    return difference;
  }
  if (workers_.at(request.rank)) {
    return fmt::format(
        "two workers claim rank {}. Give each worker its own RANK, and each run its own job name.",
        request.rank);
  }
  return std::nullopt;
}

void Coordinator::attach(Peer worker, const msg::Attach& request) {
  if (const auto objection = objection_to(request)) {
    const std::string text = labelled(*objection);
    if (phase_ == Phase::kGathering) fail(MismatchError(text));
    throw MismatchError(text);
  }
  workers_.seat(request.rank, worker);
  send(worker, msg::Admitted{});
}

std::vector<Peer> Coordinator::peers() const {
  std::vector<Peer> peers = workers_.peers();
  for (const Peer shard : shards_.peers()) peers.push_back(shard);
  return peers;
}

void Coordinator::on_message(Peer from, Message& message) {
  if (const auto* request = message.as<msg::Register>()) {
    on_register(from, *request);
  } else if (const auto rank = workers_.seat_of(from)) {
    on_worker_message(*rank, message);
  } else if (const auto shard = shards_.seat_of(from)) {
    on_shard_message(*shard, message);
  }
}

void Coordinator::on_register(Peer from, const msg::Register& request) {
  expect(phase_ == Phase::kGathering, "a shard registered with a job that has started");
  if (shards_.seat_of(from) != request.shard) shards_.seat(request.shard, from);
  if (request.workers == spec().world_size) ready_shards_.insert(request.shard);
  if (!workers_.full() || ready_shards_.size() < spec().addresses.size()) return;
  phase_ = Phase::kRunning;
  note(fmt::format("started, with world size {}, {} tensors and {}", spec().world_size,
                   spec().tensors.size(), EnumNameOptimizerKind(spec().optimizer)));
  broadcast(workers_, msg::Started{});
}

void Coordinator::on_worker_message(uint32_t rank, Message& message) {
  if (auto* commit = message.as<msg::Commit>()) {
    on_commit(rank, std::move(*commit));
  } else if (const auto* abort = message.as<msg::Abort>()) {
    on_abort(rank, *abort);
  } else {
    expect(false, "a worker sent a message that is not for a coordinator");
  }
}

void Coordinator::on_shard_message(uint32_t shard, Message& message) {
  if (const auto* norm = message.as<msg::PartialNorm>()) {
    on_partial_norm(shard, *norm);
  } else if (const auto* lost = message.as<msg::WorkerLost>()) {
    expect(lost->rank < spec().world_size, "a shard lost a rank that does not exist");
    on_worker_lost(lost->rank, printable(lost->text));
  } else if (const auto* abort = message.as<msg::Abort>()) {
    fail(error_from_peer(abort->code, abort->text));
  } else {
    expect(message.as<msg::Ended>() != nullptr && phase_ == Phase::kEnding,
           "a shard sent a message that is not for a coordinator");
    on_shard_ended(shard);
  }
}

void Coordinator::on_commit(uint32_t rank, msg::Commit commit) {
  if (commit.round < round_) return;
  expect(phase_ == Phase::kRunning && commit.round == round_, "a commit is out of turn");
  if (departure_) return fail(*departure_);
  check_commit(spec(), placement_, commit);
  commits_.emplace(rank, std::move(commit));
  if (commits_.size() < spec().world_size) return;
  try {
    decide_round();
  } catch (const MismatchError& error) {
    fail(MismatchError(labelled(fmt::format("{}, {}", when(), error.what()))));
  }
}

void Coordinator::decide_round() {
  std::vector<msg::Commit> commits;
  for (auto& [rank, commit] : std::exchange(commits_, {})) commits.push_back(std::move(commit));
  const msg::Decision decision = decide(spec(), placement_, commits);
  ++round_;
  if (decision.operation == Operation::Close) {
    phase_ = Phase::kEnding;
    return broadcast(shards_, msg::End{});
  }

  squares_ = {};
  norms_due_.clear();
  for (uint32_t shard = 0; shard < spec().addresses.size(); ++shard) {
    if (const auto peer = shards_.at(shard))
      send(*peer, narrow_to_shard(decision, placement_, shard));
    if (decision.max_norm >= 0) norms_due_.insert(shard);
  }
  if (decision.operation != Operation::Step) return;
  ++steps_;
  const uint32_t source = decision.contributions.front().slot;
  if (const auto peer = workers_.at(source); peer && source != 0) {
    send(*peer, msg::SendBuffers{.round = decision.round});
  }
}

void Coordinator::on_partial_norm(uint32_t shard, const msg::PartialNorm& norm) {
  if (norm.round + 1 != round_ || norms_due_.erase(shard) == 0) return;
  squares_.add(ExactSum(norm.digits));
  if (norms_due_.empty()) {
    broadcast(shards_, msg::Norm{.round = norm.round, .value = std::sqrt(squares_.value())});
  }
}

void Coordinator::on_abort(uint32_t rank, const msg::Abort& abort) {
  const Error error = error_from_peer(abort.code, abort.text);
  if (!abort.between_rounds || phase_ != Phase::kRunning || !commits_.empty()) return fail(error);
  // The others may still be receiving the last round's weights, and may need nothing more.
  if (!departure_) departure_ = error;
  if (const auto peer = workers_.at(rank)) send(*peer, to_failure(error));
  workers_.vacate(rank);
  if (workers_.seated() == 0) fail(*departure_);
}

void Coordinator::on_peer_lost(Peer peer, const std::string& what) {
  if (const auto rank = workers_.seat_of(peer)) {
    on_worker_lost(*rank, what);
  } else if (const auto shard = shards_.seat_of(peer)) {
    if (phase_ == Phase::kEnding) return on_shard_ended(*shard);
    fail(PeerLostError(labelled(fmt::format("{}, {} {}", when(), server(*shard), what))));
  }
}

void Coordinator::on_worker_lost(uint32_t rank, const std::string& what) {
  if (!workers_.at(rank) || phase_ == Phase::kEnding) return;
  fail(PeerLostError(labelled(fmt::format("{}, rank {} {}", when(), rank, what))));
}

void Coordinator::on_shard_ended(uint32_t shard) {
  shards_.vacate(shard);
  if (shards_.seated() > 0) return;
  note(fmt::format("closed after {} steps", steps_));
  broadcast(workers_, msg::Closed{});
  set_finished();
}

void Coordinator::fail(const Error& error) {
  effects().notes.push_back({true, error.what()});
  broadcast(workers_, to_failure(error));
  broadcast(shards_, to_failure(error));
  set_finished();
}

std::string Coordinator::waiting_for() const {
  if (phase_ == Phase::kGathering) {
    if (const auto missing = workers_.empty_seats(); !missing.empty()) {
      return fmt::format("{} of {} {} not reached {}", list_ranks(missing), spec().world_size,
                         missing.size() == 1 ? "has" : "have", printable(spec().addresses[0]));
    }
    for (uint32_t shard = 0; shard < spec().addresses.size(); ++shard) {
      if (ready_shards_.contains(shard)) continue;
      if (shards_.at(shard)) return server(shard) + " has not heard from every rank";
      return fmt::format("{} has not reached the coordinator at {}", server(shard),
                         printable(spec().addresses[0]));
    }
  }
  if (commits_.empty()) return {};
  std::vector<uint32_t> late;
  for (uint32_t rank = 0; rank < spec().world_size; ++rank) {
    if (!commits_.contains(rank)) late.push_back(rank);
  }
  return fmt::format("{} {} alive and {} not called {} yet", list_ranks(late),
                     late.size() == 1 ? "is" : "are", late.size() == 1 ? "has" : "have",
                     call_name(commits_.begin()->second.operation));
}

std::string Coordinator::server(uint32_t shard) const {
  return "server " + printable(spec().addresses[shard]);
}

std::string Coordinator::when() const {
  return phase_ == Phase::kGathering ? "before the start" : fmt::format("at step {}", steps_);
}

}  // namespace shardstep
