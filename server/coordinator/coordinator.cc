#include "server/coordinator/coordinator.h"

#include <algorithm>

#include <fmt/format.h>

#include "server/coordinator/async_rounds.h"
#include "server/coordinator/elastic_rounds.h"

namespace shardstep {
namespace {

/// How long a server that is shutting down waits for the workers' next call, if only that can tell
/// it their registered state.
constexpr std::chrono::seconds kTimeToTellState(10);

}  // namespace

Coordinator::Coordinator(Host& host, Epoch epoch, const msg::Attach& first)
    : JobRole(host, epoch, *first.spec), crew_(out()), first_(first), restorer_(crew_) {
  first_.spec.reset();
}

// ---- Admission ----

std::optional<std::string> Coordinator::objection_to(const msg::Attach& request) const {
  if (is_open(spec())) return first_difference(spec(), first_.rank, *request.spec, request.rank);
  if (phase_ != Phase::kGathering) {
    return fmt::format(
        "it is already running with {} workers, so rank {} is taken. Give this run another job "
        "name, or wait for that one to end.",
        spec().world_size, request.rank);
  }
  if (auto difference = first_difference(spec(), first_.rank, *request.spec, request.rank)) {
    return difference;
  }
  if (request.spec->resume != spec().resume) {
    return fmt::format("resume is not the same on ranks {} and {}.", first_.rank, request.rank);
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
    if (phase_ == Phase::kGathering && !is_open(spec())) abandon(MismatchError(text));
    throw MismatchError(text);
  }
  if (open_rounds_) return open_rounds_->admit(worker, request);
  if (is_open(spec()) && crew_.workers.seated() > 0) {
    return out().send(worker, msg::Busy{.why = "another worker is creating or restoring it"});
  }
  const uint32_t seat = is_open(spec()) ? 0 : request.rank;
  crew_.workers.seat(seat, worker);
  crew_.chronicle.on_worker(seat, request.rank, out().now());
  out().send(worker, msg::Admitted{.seat = seat});
}

void Coordinator::on_register(Peer from, const msg::Register& request) {
  if (phase_ != Phase::kGathering) {
    // A server that has been restarted, and that a worker has found before this one missed it.
    return out().send(
        from, to_failure(PeerLostError(out().labelled("it has started without this server."))));
  }
  if (crew_.shards.at(request.shard).value_or(from) != from) {
    // Its first connection has broken, which this server is about to notice.
    return out().send(
        from, to_failure(PeerLostError(out().labelled("this server was cut off at its start."))));
  }
  if (crew_.shards.seat_of(from) != request.shard) crew_.shards.seat(request.shard, from);
  if (request.workers == crew_.founders()) ready_shards_.insert(request.shard);
  if (crew_.workers.seated() < crew_.founders() || ready_shards_.size() < crew_.shard_count())
    return;
  phase_ = Phase::kRestoring;
  restorer_.start();
}

void Coordinator::start(const Heritage& heritage) {
  phase_ = Phase::kRunning;
  keeper_ = std::make_unique<Keeper>(crew_, heritage);
  origin_ = heritage.origin;
  fixed_rounds_ = std::make_unique<FixedRounds>(crew_, *keeper_, first_.groups);
  if (is_open(spec()) && keeper_->created()) open_up();
  out().note(fmt::format("{}: {}, with {} slots, {} tensors and {}",
                         heritage.origin == Origin::Resumed
                             ? fmt::format("resumed at step {}", keeper_->steps())
                             : "started",
                         mode_name(spec().mode), spec().world_size, spec().tensors.size(),
                         EnumNameOptimizerKind(spec().optimizer)));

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

void Coordinator::open_up() {
  if (spec().mode == Mode::Async) {
    open_rounds_ = std::make_unique<AsyncRounds>(crew_, *keeper_, first_, origin_);
  } else {
    open_rounds_ =
        std::make_unique<ElasticRounds>(crew_, *keeper_, first_, origin_, fixed_rounds_->round());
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
  if (phase_ == Phase::kRunning) {
    // The first worker asks for a turn once every shard has finished creating the job.
    const bool wants_turn =
        message.as<msg::Request>() != nullptr || message.as<msg::NextTurn>() != nullptr;
    if (wants_turn && is_open(spec()) && !open_rounds_ && keeper_->created()) open_up();
    return rounds().on_worker_message(rank, message);
  }
  const auto* abort = message.as<msg::Abort>();
  expect(abort != nullptr || phase_ > Phase::kRunning, "a worker's message is out of turn");
  if (abort != nullptr) crew_.fail(error_from_peer(abort->code, abort->text));
}

void Coordinator::on_shard_message(uint32_t shard, Message& message) {
  if (const auto* lost = message.as<msg::WorkerLost>()) {
    on_worker_lost(lost->rank, printable(lost->text));
  } else if (const auto* abort = message.as<msg::Abort>()) {
    const Error why = error_from_peer(abort->code, abort->text);
    abort->between_rounds ? stop(why) : crew_.fail(why);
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
    rounds().on_shard_message(shard, message);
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
  if (phase_ == Phase::kRunning) return rounds().on_worker_lost(rank, what);
  crew_.fail_with<PeerLostError>(fmt::format("{}, rank {} {}", when(), rank, what));
  if (phase_ > Phase::kRunning) crew_.workers.vacate(rank);
}

void Coordinator::on_tick() {
  if (phase_ == Phase::kRunning || phase_ == Phase::kSaving) keeper_->on_tick();
  advance();
}

void Coordinator::stop(const Error& why) {
  if (phase_ != Phase::kRunning || open_rounds_ || !fixed_rounds_->withholds_state()) {
    crew_.fail(why);
  } else if (!stopping_) {
    stopping_ = {why, out().now() + kTimeToTellState};
    keeper_->request();
  }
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
    if (!crew_.failure) rounds().advance();
    if (stopping_ && (!keeper_->holds_back() || out().now() >= stopping_->second))
      crew_.fail(stopping_->first);
    if (!crew_.failure && !rounds().closed()) return;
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
        fmt::format("{} after {} steps", rounds().closed() ? "closed" : "idle", keeper_->steps()));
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
  msg::Heartbeat heartbeat;
  heartbeat.restoring = phase_ == Phase::kRestoring;
  heartbeat.waiting_for = phase_ == Phase::kGathering ? waiting_for_start()
                          : heartbeat.restoring       ? restorer_.waiting_for()
                          : phase_ == Phase::kRunning ? rounds().waiting_for()
                                                      : keeper_->waiting_for();
  return heartbeat;
}

void Coordinator::on_activity(Peer from, const msg::Activity& activity) {
  if (const auto seat = crew_.workers.seat_of(from))
    crew_.chronicle.on_activity(*seat, activity, out().now());
}

CoordinatorStatus Coordinator::status(bool with_timeline, Time now) const {
  CoordinatorStatus status = crew_.chronicle.status(crew_.workers, with_timeline, now);
  status.waiting_for = heartbeat().waiting_for;
  const auto describe_as = [&](const char* state, const char* otherwise) {
    status.state = state;
    if (status.waiting_for.empty()) status.waiting_for = otherwise;
  };
  if (phase_ == Phase::kGathering) {
    describe_as("starting", "the workers are arriving");
  } else if (phase_ == Phase::kRestoring) {
    describe_as("restoring", "the servers are reading their folders");
  } else if (phase_ == Phase::kRunning) {
    describe_as("running", deserted() ? "no worker is left" : "every worker is computing");
    status.staleness = rounds().staleness();
  } else {
    describe_as("saving", "the servers are ending the run");
  }
  if (keeper_) {
    status.step = keeper_->steps();
    status.checkpoint_error = keeper_->error();
  }
  // Until the timeout, a worker that is stopped or cut off passes for one that is slow.
  for (const WorkerStatus& worker : status.workers) {
    if (worker.silent_seconds < 6 * seconds(heartbeat_interval(spec()))) continue;
    status.waiting_for =
        fmt::format("rank {} has been silent for {:.0f} s, and may be stopped or cut off",
                    worker.rank, worker.silent_seconds);
    break;
  }
  return status;
}

std::string Coordinator::waiting_for_start() const {
  if (crew_.workers.seated() < crew_.founders()) {
    const auto missing = crew_.workers.empty_seats();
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
