#include "server/coordinator/coordinator.h"

#include <algorithm>

#include <fmt/format.h>

#include "server/coordinator/fixed_rounds.h"

namespace shardstep {

Coordinator::Coordinator(Host& host, Epoch epoch, const msg::Attach& first)
    : JobRole(host, epoch, *first.spec),
      crew_(out()),
      first_rank_(first.rank),
      first_groups_(first.groups),
      restorer_(crew_) {}

// ---- Admission ----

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
  if (request.spec->resume != spec().resume) {
    return fmt::format("resume is not the same on ranks {} and {}.", first_rank_, request.rank);
  }
  if (crew_.workers.at(request.rank)) {
    return fmt::format(
        "two workers claim rank {}. Give each worker its own RANK, and each run its own job name.",
        request.rank);
  }
  return std::nullopt;
}

void Coordinator::attach(Peer worker, const msg::Attach& request) {
  if (phase_ > Phase::kRunning) {
    const std::string why = keeper_->waiting_for();
    return out().send(worker, msg::Busy{.why = "its last run is still being saved" +
                                               (why.empty() ? "" : ": " + why)});
  }
  if (const auto objection = objection_to(request)) {
    const std::string text = out().labelled(*objection);
    if (phase_ == Phase::kGathering) abandon(MismatchError(text));
    throw MismatchError(text);
  }
  crew_.workers.seat(request.rank, worker);
  out().send(worker, msg::Admitted{});
}

void Coordinator::on_register(Peer from, const msg::Register& request) {
  expect(phase_ == Phase::kGathering, "a shard registered with a job that has started");
  if (crew_.shards.seat_of(from) != request.shard) crew_.shards.seat(request.shard, from);
  if (request.workers == spec().world_size) ready_shards_.insert(request.shard);
  if (!crew_.workers.full() || ready_shards_.size() < crew_.shard_count()) return;
  phase_ = Phase::kRestoring;
  restorer_.start();
}

void Coordinator::start(const Heritage& heritage) {
  phase_ = Phase::kRunning;
  keeper_ = std::make_unique<Keeper>(crew_, heritage);
  rounds_ = std::make_unique<FixedRounds>(crew_, *keeper_, first_groups_);
  out().note(fmt::format(
      "{}, with world size {}, {} tensors and {}",
      heritage.origin == Origin::Resumed ? fmt::format("resumed at step {}", keeper_->steps())
                                         : "started",
      spec().world_size, spec().tensors.size(), EnumNameOptimizerKind(spec().optimizer)));

  msg::Started started;
  started.origin = heritage.origin;
  started.progress = std::make_unique<Progress>(heritage.progress);
  for (const auto& [rank, peer] : crew_.workers.by_seat()) {
    started.progress->states.clear();
    for (const NamedState& state : heritage.progress.states) {
      if (state.rank == rank) started.progress->states.push_back(state);
    }
    out().send(peer, started);
  }
}

// ---- Events ----

std::vector<Peer> Coordinator::peers() const {
  std::vector<Peer> peers = crew_.workers.peers();
  for (const Peer shard : crew_.shards.peers()) peers.push_back(shard);
  return peers;
}

void Coordinator::on_message(Peer from, Message& message) {
  if (const auto* request = message.as<msg::Register>()) {
    on_register(from, *request);
  } else if (const auto rank = crew_.workers.seat_of(from)) {
    on_worker_message(*rank, message);
  } else if (const auto shard = crew_.shards.seat_of(from)) {
    on_shard_message(*shard, message);
  }
  advance();
}

void Coordinator::on_worker_message(uint32_t rank, Message& message) {
  if (phase_ == Phase::kRunning) return rounds_->on_worker_message(rank, message);
  const auto* abort = message.as<msg::Abort>();
  expect(abort != nullptr || phase_ > Phase::kRunning, "a worker's message is out of turn");
  if (abort != nullptr) crew_.fail(error_from_peer(abort->code, abort->text));
}

void Coordinator::on_shard_message(uint32_t shard, Message& message) {
  if (const auto* lost = message.as<msg::WorkerLost>()) {
    on_worker_lost(lost->rank, printable(lost->text));
  } else if (const auto* abort = message.as<msg::Abort>()) {
    crew_.fail(error_from_peer(abort->code, abort->text));
  } else if (message.as<msg::WantCheckpoint>() != nullptr) {
    if (phase_ == Phase::kRunning) keeper_->request();
  } else if (phase_ <= Phase::kRestoring) {
    expect(restorer_.on_message(shard, message), "a shard's message is out of turn");
  } else if (const auto* saved = message.as<msg::Saved>()) {
    keeper_->on_saved(shard, *saved);
  } else if (const auto* halted = message.as<msg::Halted>()) {
    expect(phase_ == Phase::kHalting, "a shard halted out of turn");
    halted_[shard] = halted->version;
  } else if (message.as<msg::Ended>() != nullptr) {
    if (phase_ != Phase::kEnding) {
      return abandon(crew_.failure.value_or(PeerLostError(out().labelled("a server gave it up."))));
    }
    crew_.shards.vacate(shard);
  } else if (phase_ == Phase::kRunning) {
    rounds_->on_shard_message(shard, message);
  }
}

void Coordinator::on_peer_lost(Peer peer, const std::string& what) {
  if (const auto rank = crew_.workers.seat_of(peer)) {
    on_worker_lost(*rank, what);
  } else if (const auto shard = crew_.shards.seat_of(peer)) {
    if (phase_ != Phase::kEnding) {
      return abandon(PeerLostError(
          out().labelled(fmt::format("{}, {} {}", when(), crew_.server(*shard), what))));
    }
    crew_.shards.vacate(*shard);
  }
  advance();
}

void Coordinator::on_worker_lost(uint32_t rank, const std::string& what) {
  if (!crew_.workers.at(rank)) return;
  crew_.fail_with<PeerLostError>(fmt::format("{}, rank {} {}", when(), rank, what));
  if (phase_ > Phase::kRunning) crew_.workers.vacate(rank);
}

void Coordinator::on_tick() {
  if (phase_ == Phase::kRunning || phase_ == Phase::kSaving) keeper_->on_tick();
  advance();
}

void Coordinator::stop(const Error& why) {
  crew_.fail(why);
  advance();
}

// ---- From phase to phase ----

void Coordinator::advance() {
  if (finished()) return;
  if (phase_ <= Phase::kRestoring) {
    if (crew_.failure) return abandon(*crew_.failure);
    if (const Heritage* heritage = restorer_.result()) start(*heritage);
  }
  if (phase_ == Phase::kRunning) {
    if (!crew_.failure) rounds_->advance();
    if (!crew_.failure && !rounds_->closed()) return;
    if (crew_.failure) dismiss_workers(*crew_.failure);
    phase_ = Phase::kHalting;
    crew_.tell_all(crew_.shards, msg::Halt{});
  }
  if (phase_ == Phase::kHalting && halted_.size() == crew_.shard_count()) {
    phase_ = Phase::kSaving;
    const auto by_version = [](const auto& a, const auto& b) { return a.second < b.second; };
    keeper_->finish(std::min_element(halted_.begin(), halted_.end(), by_version)->second);
  }
  if (stuck() && crew_.workers.seated() > 0) {
    dismiss_workers(DataError(
        out().labelled(keeper_->error() +
                       " The servers keep the last step in memory, and save it once they can.")));
  }
  if (phase_ == Phase::kSaving && keeper_->settled()) {
    phase_ = Phase::kEnding;
    crew_.tell_all(crew_.shards, msg::End{});
  }
  if (phase_ == Phase::kEnding && crew_.shards.seated() == 0) {
    out().note(
        fmt::format("{} after {} steps", rounds_->closed() ? "closed" : "idle", keeper_->steps()));
    crew_.tell_all(crew_.workers, msg::Closed{});
    set_finished();
  }
}

void Coordinator::dismiss_workers(const Error& why) {
  out().log(why);
  crew_.tell_all(crew_.workers, to_failure(why));
  crew_.workers = Roster(0);
}

void Coordinator::abandon(const Error& why) {
  dismiss_workers(why);
  crew_.tell_all(crew_.shards, to_failure(why));
  set_finished();
}

// ---- Saying what it waits for ----

msg::Heartbeat Coordinator::heartbeat() const {
  switch (phase_) {
    case Phase::kGathering:
      return {.waiting_for = waiting_for_start()};
    case Phase::kRestoring:
      return {.waiting_for = restorer_.waiting_for(), .restoring = true};
    case Phase::kRunning:
      return {.waiting_for = rounds_->waiting_for()};
    default:
      return {.waiting_for = keeper_->waiting_for()};
  }
}

std::string Coordinator::waiting_for_start() const {
  if (const auto missing = crew_.workers.empty_seats(); !missing.empty()) {
    return fmt::format("{} of {} {} not reached {}", list_ranks(missing), spec().world_size,
                       missing.size() == 1 ? "has" : "have", printable(spec().addresses[0]));
  }
  for (uint32_t shard = 0; shard < crew_.shard_count(); ++shard) {
    if (ready_shards_.contains(shard)) continue;
    if (crew_.shards.at(shard)) return crew_.server(shard) + " has not heard from every rank";
    return fmt::format("{} has not reached the coordinator at {}", crew_.server(shard),
                       printable(spec().addresses[0]));
  }
  return {};
}

std::string Coordinator::when() const {
  return keeper_ ? fmt::format("at step {}", keeper_->steps()) : "before the start";
}

}  // namespace shardstep
