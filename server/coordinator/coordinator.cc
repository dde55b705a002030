#include "server/coordinator/coordinator.h"

#include <algorithm>

#include <fmt/format.h>

#include "common/job/run_settings.h"
#include "server/coordinator/async_rounds.h"
#include "server/coordinator/elastic_rounds.h"
#include "server/coordinator/local_rounds.h"

namespace shardstep {
namespace {

/// How long a server that is shutting down waits for the workers' next call, if only that can tell
/// it their registered state or bring a snapshot.
constexpr std::chrono::seconds kTimeToTellState(10);

}  // namespace

Coordinator::Coordinator(ServerContext& server, Epoch epoch, const msg::Attach& first,
                         Assignment plan)
    : JobStateMachine(server, epoch, *first.spec, plan.map),
      context_(out(), std::move(plan)),
      first_(first),
      restorer_(context_) {
  first_.spec.reset();
}

// ---- Admission ----

std::optional<std::string> Coordinator::objection_to(const msg::Attach& request) const {
  auto difference = first_difference(spec(), worker_label(first_.rank, first_.name), *request.spec,
                                     worker_label(request.rank, request.name));
  if (is_open(spec())) return difference;
  if (phase_ != Phase::kGathering) {
    return fmt::format(
        "it is already running with {} workers, so rank {} is taken. Give this run another job "
        "name, or wait for that one to end.",
        spec().world_size, request.rank);
  }
  if (difference) return difference;
  if (request.spec->resume != spec().resume) {
    return fmt::format("resume is not the same on ranks {} and {}.", first_.rank, request.rank);
  }
  if (context_.workers.at(request.rank)) {
    return fmt::format(
        "two workers claim rank {}. Give each worker its own RANK, and each run its own job name.",
        request.rank);
  }
  return std::nullopt;
}

void Coordinator::attach(Peer worker, const msg::Attach& request) {
  if (phase_ > Phase::kRunning) {
    const std::string why = scheduler_->waiting_for();
    return out().send(worker, msg::Busy{.why = "its last run is still being saved" +
                                               (why.empty() ? "" : ": " + why)});
  }
  if (gives_way_to(request))
    return out().send(worker, msg::Busy{.why = "its last run is ending", .is_stalled = true});
  if (const auto objection = objection_to(request)) {
    const std::string text = out().labelled(*objection);
    if (phase_ == Phase::kGathering && !is_open(spec())) abandon(MismatchError(text));
    throw MismatchError(text);
  }
  if (is_open(spec())) arrivals_.add(request);
  if (open_rounds_) return open_rounds_->admit(worker, request);
  if (is_open(spec()) && context_.workers.seated() > 0) {
    return out().send(worker, msg::Busy{.why = "another worker is creating or restoring it"});
  }
  const uint32_t seat = is_open(spec()) ? 0 : request.rank;
  context_.workers.seat(seat, worker);
  hosts_.add(request);
  arrivals_.add(request);
  context_.stats.on_worker(seat, request, out().now());
  context_.admit(seat);
}

void Coordinator::on_register(Peer from, const msg::Register& request) {
  if (phase_ != Phase::kGathering) {
    // A server that has been restarted, and that a worker has found before this one missed it.
    return out().send(
        from, to_failure(PeerLostError(out().labelled("it has started without this server."))));
  }
  if (context_.shards.at(request.shard).value_or(from) != from) {
    // Its first connection has broken, which this server is about to notice.
    return out().send(
        from, to_failure(PeerLostError(out().labelled("this server was cut off at its start."))));
  }
  if (context_.shards.seat_of(from) != request.shard) context_.shards.seat(request.shard, from);
  context_.window = std::min(context_.window, request.window);
  if (request.workers == context_.founders()) ready_shards_.insert(request.shard);
  if (context_.workers.seated() < context_.founders() ||
      ready_shards_.size() < context_.shard_count())
    return;
  phase_ = Phase::kRestoring;
  restorer_.start(arrivals_.continuation());
}

void Coordinator::start(const RestoredJob& restored) {
  const msg::Continuation* continuation = arrivals_.continuation();
  if (continuation != nullptr && !arrivals_.can_continue(restored)) {
    const Error why = cannot_continue(spec(), continuation->steps);
    dismiss_workers(why);
    return abandon(why);
  }
  phase_ = Phase::kRunning;
  if (continuation != nullptr && restored.description)
    context_.snapshots = restored.description->snapshots;
  scheduler_ = std::make_unique<CheckpointScheduler>(context_, restored);
  origin_ = restored.origin;
  context_.host_sizes =
      continuation != nullptr ? continuation->host_sizes : hosts_.choose(context_, restored);
  fixed_rounds_ =
      std::make_unique<FixedRounds>(context_, *scheduler_, first_.groups, restored.round);
  if (is_open(spec()) && scheduler_->created()) open_up();
  const std::string kind =
      is_process_group(spec())
          ? fmt::format("a process group of {} ranks", spec().world_size)
          : fmt::format("{}, with {} slots, {} tensors and {}", mode_name(spec().mode),
                        spec().world_size, spec().tensors.size(),
                        EnumNameOptimizerKind(spec().optimizer));
  out().note(fmt::format("{}: {}",
                         restored.origin == Origin::Resumed
                             ? fmt::format("resumed at step {}{}", scheduler_->steps(),
                                           restored.description ? " from memory" : "")
                             : "started",
                         kind));

  send_started(restored);
  if (!context_.plan.shortfall.empty())
    context_.alert("it has fewer copies than replicas asks for: " + context_.plan.shortfall + ".");
  const std::string changes = changed_settings(restored.progress.settings, spec());
  if (changes.empty()) return;
  context_.alert(
      fmt::format("it resumes from step {} with other settings, which hold from here on: {}. {}",
                  scheduler_->steps(), changes, how_to_start_afresh(spec())));
}

void Coordinator::send_started(const RestoredJob& restored) {
  msg::Started started;
  started.origin = restored.origin;
  started.progress = boxed(restored.progress);
  started.progress->host_sizes = context_.host_sizes;
  started.round = restored.round;
  started.lineage = restorer_.lineage();
  started.is_saved = !restored.description;
  started.pieces = arrivals_.pieces();
  for (const auto& [rank, peer] : context_.workers.by_seat()) {
    started.progress->states.clear();
    for (const NamedState& state : restored.progress.states) {
      if (state.rank == rank) started.progress->states.push_back(state);
    }
    started.snapshot = rank < context_.snapshots.size() ? context_.snapshots[rank] : 0;
    out().send(peer, started);
  }
}

void Coordinator::open_up() {
  if (spec().mode == Mode::Async) {
    open_rounds_ = std::make_unique<AsyncRounds>(context_, *scheduler_, first_, origin_);
  } else if (spec().mode == Mode::Local) {
    open_rounds_ = std::make_unique<LocalRounds>(context_, *scheduler_, first_, origin_,
                                                 fixed_rounds_->round());
  } else {
    open_rounds_ = std::make_unique<ElasticRounds>(context_, *scheduler_, first_, origin_,
                                                   fixed_rounds_->round());
  }
}

// ---- Events ----

std::vector<Peer> Coordinator::peers() const {
  std::vector<Peer> peers = context_.workers.peers();
  for (const Peer shard : context_.shards.peers()) peers.push_back(shard);
  return peers;
}

void Coordinator::on_message(Peer from, Message& message) {
  if (const auto* request = message.as<msg::Register>()) {
    on_register(from, *request);
  } else if (const auto rank = context_.workers.seat_of(from)) {
    on_worker_message(*rank, message);
  } else if (const auto shard = context_.shards.seat_of(from)) {
    on_shard_message(*shard, message);
  }
  advance();
}

void Coordinator::on_worker_message(uint32_t rank, Message& message) {
  if (on_lost_server(message)) return;
  if (phase_ == Phase::kRunning) {
    // The first worker asks for a turn once every shard has finished creating the job.
    const bool wants_turn =
        message.as<msg::Request>() != nullptr || message.as<msg::NextTurn>() != nullptr;
    if (wants_turn && is_open(spec()) && !open_rounds_ && scheduler_->created()) open_up();
    return rounds().on_worker_message(rank, message);
  }
  const auto* abort = message.as<msg::Abort>();
  expect(abort != nullptr || phase_ > Phase::kRunning, "a worker's message is out of turn");
  if (abort != nullptr) context_.fail(error_from_peer(abort->code, abort->text));
}

void Coordinator::on_shard_message(uint32_t shard, Message& message) {
  if (const auto* lost = message.as<msg::WorkerLost>()) {
    if (is_replicated(spec()) && !is_open(spec()) && phase_ == Phase::kRunning && !lost->awaited) {
      // It may be the shard that is cut off. A worker that is alive says so, and any other is
      // about to be missed here too.
      return context_.tell(context_.workers, lost->rank, msg::Probe{.shard = shard});
    }
    if (!lost->awaited) return on_worker_lost(lost->rank, printable(lost->text));
    if (phase_ == Phase::kRunning)
      fixed_rounds_->on_awaited_rank_gone(lost->rank, printable(lost->text));
  } else if (const auto* abort = message.as<msg::Abort>()) {
    const Error why = error_from_peer(abort->code, abort->text);
    if (abort->between_rounds) return stop(why);
    if (abort->rejoin && is_replicated(spec())) return on_server_lost(why);
    context_.fail(why);
  } else if (message.as<msg::WantCheckpoint>() != nullptr) {
    if (phase_ == Phase::kRunning) scheduler_->request();
  } else if (phase_ <= Phase::kRestoring) {
    expect(restorer_.on_message(shard, message), "a shard's message is out of turn");
  } else if (const auto* saved = message.as<msg::Saved>()) {
    scheduler_->on_saved(shard, *saved);
  } else if (const auto* halted = message.as<msg::Halted>()) {
    expect(phase_ == Phase::kHalting, "a shard halted out of turn");
    halted_[shard] = halted->version;
  } else if (message.as<msg::Ended>() != nullptr) {
    if (phase_ != Phase::kEnding) {
      return abandon(
          context_.failure.value_or(PeerLostError(out().labelled("a server gave it up."))));
    }
    context_.shards.vacate(shard);
  } else if (phase_ == Phase::kRunning) {
    rounds().on_shard_message(shard, message);
  }
}

void Coordinator::on_peer_lost(Peer peer, const std::string& what) {
  if (const auto rank = context_.workers.seat_of(peer)) {
    on_worker_lost(*rank, what);
  } else if (const auto shard = context_.shards.seat_of(peer)) {
    if (phase_ != Phase::kEnding) {
      return abandon(PeerLostError(
          out().labelled(fmt::format("{}, {} {}", when(), context_.server(*shard), what))));
    }
    context_.shards.vacate(*shard);
  }
  advance();
}

void Coordinator::on_worker_lost(uint32_t rank, const std::string& what) {
  if (!context_.workers.at(rank)) return;
  if (phase_ == Phase::kRunning) return rounds().on_worker_lost(rank, what);
  context_.fail_with<PeerLostError>(
      fmt::format("{}, {} {}", when(), context_.stats.label_of(rank), what));
  if (phase_ > Phase::kRunning) context_.workers.vacate(rank);
}

void Coordinator::on_tick() {
  if (phase_ == Phase::kRunning || phase_ == Phase::kSaving) scheduler_->on_tick();
  if (const auto time = step_time(out().now()); time && time->is_clip_bound && !has_advised_) {
    has_advised_ = true;
    context_.alert(time->advice);
  }
  advance();
}

void Coordinator::end_with(const Error& why) {
  is_replicated(spec()) && why.code() == ExitCode::kRunAgain ? context_.interrupt(why)
                                                             : context_.fail(why);
}

void Coordinator::stop(const Error& why) {
  if (phase_ != Phase::kRunning || open_rounds_ || !fixed_rounds_->withholds_state()) {
    end_with(why);
  } else if (!stopping_) {
    stopping_ = {why, out().now() + kTimeToTellState};
    scheduler_->request();
  }
  advance();
}

msg::Stopping Coordinator::stop_on_request() {
  stop(StoppedError(out().labelled(
      fmt::format("it was stopped {} by `shardstep jobs stop`. Run it again to resume.", when()))));
  return {.epoch = static_cast<uint64_t>(epoch()),
          .waiting_for = heartbeat().waiting_for,
          .error = stuck() ? scheduler_->error() : ""};
}

// ---- From phase to phase ----

void Coordinator::advance() {
  if (finished()) return;
  if (phase_ <= Phase::kRestoring) {
    if (context_.failure) return abandon(*context_.failure);
    if (const RestoredJob* restored = restorer_.result()) start(*restored);
    if (finished()) return;
  }
  if (phase_ == Phase::kRunning) {
    if (!context_.failure) rounds().advance();
    advance_pause();
    if (!was_caught_up_ && is_caught_up() && scheduler_->has_tried()) on_caught_up();
    if (finished()) return;
    if (stopping_ && (!scheduler_->is_due() || out().now() >= stopping_->second))
      end_with(stopping_->first);
    if (!context_.failure && !rounds().closed()) return;
    if (context_.failure) dismiss_workers(*context_.failure, context_.is_interrupted);
    phase_ = Phase::kHalting;
    context_.tell_all(context_.shards, msg::Halt{});
  }
  if (phase_ == Phase::kHalting && halted_.size() == context_.shard_count()) {
    phase_ = Phase::kSaving;
    const auto by_version = [](const auto& a, const auto& b) { return a.second < b.second; };
    scheduler_->finish(std::min_element(halted_.begin(), halted_.end(), by_version)->second);
  }
  // What cannot be saved of a run that is to go on stays in memory, as all of it does.
  if (phase_ == Phase::kSaving && (stuck() || scheduler_->settled()) && context_.is_interrupted &&
      replicates_rounds(spec()) && !is_moving_) {
    return abandon(context_.failure.value());
  }
  if (stuck() && context_.workers.seated() > 0) {
    dismiss_workers(DataError(
        out().labelled(scheduler_->error() +
                       " The servers keep the last step in memory, and save it once they can.")));
  }
  if (phase_ == Phase::kSaving && scheduler_->settled()) {
    phase_ = Phase::kEnding;
    context_.tell_all(context_.shards,
                      msg::End{.closed = rounds().closed() ? restorer_.lineage() : 0});
  }
  if (phase_ == Phase::kEnding && context_.shards.seated() == 0) {
    out().note(fmt::format("{} after {} {}", rounds().closed() ? "closed" : "idle", steps(),
                           is_process_group(spec()) ? "collectives" : "steps"));
    context_.tell_all(context_.workers, msg::Closed{});
    set_finished();
  }
}

void Coordinator::dismiss_workers(const Error& why, bool rejoin) {
  out().log(why);
  msg::Failure failure = to_failure(why);
  failure.rejoin = rejoin;
  failure.is_saved = is_moving_ && scheduler_->is_saved();
  context_.tell_all(context_.workers, failure);
  context_.workers = PeerTable(0);
}

void Coordinator::abandon(const Error& why) {
  dismiss_workers(why, is_replicated(spec()) && why.code() == ExitCode::kRunAgain);
  context_.tell_all(context_.shards, to_failure(why));
  set_finished();
}

uint64_t Coordinator::steps() const {
  return is_process_group(spec()) ? fixed_rounds_->collective_calls() : scheduler_->steps();
}

std::string Coordinator::when() const {
  return scheduler_ ? fmt::format("at step {}", steps()) : "before the start";
}

}  // namespace shardstep
