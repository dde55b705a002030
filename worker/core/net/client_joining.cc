// The part of Client that finds the job's servers and joins a run: its first, or one that goes on
// after a server was lost or the job has moved.

#include <algorithm>

#include <fmt/format.h>

#include "common/base/text.h"
#include "common/net/address.h"
#include "worker/core/net/client.h"

namespace shardstep {
namespace {

constexpr std::chrono::milliseconds kFirstRetry(10);
/// For a server that neither answers nor refuses, before a later one is asked to coordinate.
constexpr std::chrono::milliseconds kPatienceForFirst(300);

}  // namespace

// ---- The handshake ----

void Client::on_connected(size_t link) {
  if (is_stale(link) || stage_ > Stage::kAttaching || links_[link].is_open) return;
  if (stage_ == Stage::kAttaching && handshake_.is_welcomed(link)) return;
  handshake_.set_trouble(link, "accepts connections but does not answer as a Shardstep server",
                         false);
  send_anyway(link, msg::Hello{});
}

void Client::on_disconnected(size_t link, const std::string& why, Time now) {
  if (stopped() || is_stale(link) || stage_ == Stage::kResting) return;
  now_ = now;
  const bool is_scouting = is_replicated(spec_) && epoch_ == Epoch::kNone;
  if (stage_ != Stage::kHandshake && !is_scouting)
    return on_server_lost(link, "disconnected. Its process died, or its network did.");
  handshake_.set_trouble(link, why, true);
  if (link == control_link()) stage_ = Stage::kHandshake;
  if (is_scouting) choose_coordinator();
}

bool Client::on_joining_message(size_t link, Message& message) {
  if (const auto* welcome = message.as<msg::Welcome>()) {
    on_welcome(link, *welcome);
  } else if (const auto* busy = message.as<msg::Busy>()) {
    on_busy(*busy);
  } else if (const auto* moved = message.as<msg::Moved>()) {
    on_moved(*moved);
  } else if (const auto* admitted = message.as<msg::Admitted>()) {
    on_admitted(message.epoch(), *admitted);
  } else if (auto* started = message.as<msg::Started>(); started && message.epoch() == epoch_) {
    expect(stage_ == Stage::kAttaching && link == control_link() && started->progress,
           "a start is out of turn");
    started_ = std::move(*started);
    start_when_open();
  } else if (message.as<msg::Closed>() != nullptr && stage_ == Stage::kAttaching) {
    expect(phase_ == Phase::kInRound, "a job has closed out of turn");
    stop(msg::Closed());
  } else {
    return false;
  }
  return true;
}

void Client::on_welcome(size_t link, const msg::Welcome& welcome) {
  if (is_joined() || handshake_.is_welcomed(link)) return;
  revision_ = std::min(revision_, welcome.revision);
  if (revision_ < kRevisionOfReplicas && is_replicated(spec_)) throw server_too_old("replicas");
  handshake_.welcome(link, welcome.server_id, spec_);
  if (epoch_ != Epoch::kNone) return open(link);
  if (is_replicated(spec_)) return choose_coordinator();
  if (handshake_.complaint(spec_)) return;

  for (size_t shard = 0; shard < control_link(); ++shard)
    spec_.server_ids[shard] = handshake_.id_of(shard);
  if (revision_ == 0) request_.host = 0;
  if (revision_ < kRevisionOfTasks && spec_.ema_decay != 0) throw server_too_old("ema_decay");
  if (revision_ < kRevisionOfCodecs && spec_.mode == Mode::Local)
    throw server_too_old("mode=\"local\"");
  if (revision_ < kRevisionOfCodecs && spec_.codec != Codec::None)
    throw server_too_old("wire=\"int8\"");
  attach();
}

void Client::choose_coordinator() {
  if (stage_ != Stage::kHandshake) return;
  const Time patient_until = stage_since_ + kPatienceForFirst;
  std::optional<uint32_t> server = handshake_.choose_coordinator(now_ < patient_until);
  if (now_ < patient_until) next_tick_ = std::min(next_tick_, patient_until);
  if (preferred_ && handshake_.is_welcomed(*preferred_)) server = preferred_;
  if (!server) return;
  if (handshake_.server_of(control_link()) != *server) {
    handshake_.redirect(control_link(), *server);
    effects_.dials.insert(control_link());
  } else if (handshake_.is_welcomed(control_link())) {
    attach();
  }
}

// ---- Attaching ----

void Client::attach() {
  stage_ = Stage::kAttaching;
  turned_away_ = false;
  links_[control_link()].last_heard = now_;
  msg::Attach request = request_;
  request.spec = boxed(spec_);
  request.server = handshake_.server_of(control_link());
  if (phase_ != Phase::kStarting) {
    continuation_.round = round_ + (is_round_answered_ ? 1 : 0);
    continuation_.steps = steps_;
    continuation_.pieces = reductions_.unanswered();
    request.continuation = boxed(continuation_);
  }
  send_anyway(control_link(), std::move(request));
}

void Client::on_busy(const msg::Busy& busy) {
  expect(stage_ == Stage::kAttaching && epoch_ == Epoch::kNone, "a refusal is out of turn");
  coordinator_waits_for_ = printable(busy.why);
  if (!busy.is_stalled) start_deadline_ = now_ + timeout_of(spec_);
  if (busy.coordinator >= 0 && std::cmp_less(busy.coordinator, control_link()) &&
      is_replicated(spec_))
    preferred_ = busy.coordinator;
  turned_away_ = true;
  // A worker that has been kept waiting is still to be prompt once a move is over.
  constexpr std::chrono::milliseconds kLastRetry(100);
  next_tick_ = std::min(next_tick_, now_ + std::clamp<Duration>((now_ - joining_since_) / 4,
                                                                kFirstRetry, kLastRetry));
}

void Client::on_moved(const msg::Moved& moved) {
  expect(stage_ == Stage::kAttaching && epoch_ == Epoch::kNone && !moved.servers.empty() &&
             moved.servers.size() <= limits::kServers,
         "news of a move is out of turn");
  if (moved.chunk_bytes != 0) return stop(moved);
  expect(moved.generation > request_.generation, "a job has moved back in time");
  for (const std::string& address : moved.servers) parse_address(address);
  const std::string list = printable(fmt::to_string(fmt::join(moved.servers, ",")));
  if (!hosts_of(spec_).empty()) {
    throw MismatchError(fmt::format("{} has moved to {}. Give its workers and its hosts that list.",
                                    job_label(spec_), list));
  }
  effects_.notes.push_back(fmt::format("{} has moved to {}, and {} follows it.", job_label(spec_),
                                       list, worker_label(request_.rank, request_.name)));
  follow_move(moved, spec_, request_);
  placement_ = std::make_shared<Placement>(spec_);
  start_deadline_ = now_ + timeout_of(spec_);
  joining_since_ = now_;
  dial_all();
}

void Client::on_admitted(Epoch epoch, const msg::Admitted& admitted) {
  expect(stage_ == Stage::kAttaching && epoch_ == Epoch::kNone, "an admission is out of turn");
  if (is_replicated(spec_)) {
    check_map(spec_, admitted.map.get());
    map_ = *admitted.map;
  }
  epoch_ = epoch;
  seat_ = admitted.seat;
  slot_ = is_open(spec_) ? 0 : seat_;
  coordinator_waits_for_.clear();
  if (!hosts_of(spec_).empty()) effects_.events.emplace_back(Admission{epoch, spec_.server_ids});
  for (uint32_t shard = 0; shard < control_link() && stage_ == Stage::kAttaching; ++shard) {
    if (server_of(map_, shard) == shard && handshake_.is_welcomed(shard)) {
      open(shard);
    } else {
      handshake_.redirect(shard, server_of(map_, shard));
      effects_.dials.insert(shard);
    }
  }
}

void Client::open(size_t shard) {
  const ShardCopy* primary = primary_of(map_, static_cast<uint32_t>(shard));
  if (primary != nullptr && primary->server_id != handshake_.id_of(shard)) {
    return on_server_lost(shard,
                          "is not the one that the job has in that place of its list. Every "
                          "worker needs the same servers in the same order.");
  }
  msg::Open request;
  request.spec = boxed(spec_);
  request.seat = seat_;
  request.identity = request_.identity;
  request.shard = static_cast<uint32_t>(shard);
  request.generation = request_.generation;
  send_anyway(shard, std::move(request));
  links_[shard].is_open = true;
  start_when_open();
}

// ---- Starting ----

void Client::start_when_open() {
  const auto shards = std::span(links_).first(control_link());
  if (!started_ || !std::ranges::all_of(shards, &Link::is_open)) return;
  msg::Started started = *std::exchange(started_, std::nullopt);
  stage_ = Stage::kJoined;
  interruption_.reset();
  for (Link& link : links_) link.last_heard = now_;
  if (phase_ != Phase::kStarting) return continue_run(started);

  round_ = started.round;
  steps_ = started.progress->steps;
  continuation_ = {.lineage = started.lineage,
                   .is_saved = started.is_saved,
                   .host_sizes = started.progress->host_sizes};
  spec_.resume = Resume::Allow;
  reductions_.restart(control_link(), {});
  journal_.begin_round(!is_open(spec_) && is_replicated(spec_));
  if (request_.host != 0) join_host(started.progress->host_sizes);
  phase_ = Phase::kIdle;
  started.revision = revision_;
  if (request_.generation != 0)
    started.moved =
        boxed(msg::Moved{.servers = spec_.addresses, .generation = request_.generation});
  effects_.events.emplace_back(std::move(started));
}

void Client::continue_run(const msg::Started& started) {
  const bool is_behind = started.round == continuation_.round + 1;
  expect(is_behind ? phase_ == Phase::kInRound && !is_round_answered_
                   : started.round == continuation_.round,
         "a run goes on from another round");
  effects_.notes.push_back(fmt::format("{}: {} goes on at step {}, after {:.3f} s.",
                                       job_label(spec_), worker_label(request_.rank, request_.name),
                                       steps_, seconds(now_ - interrupted_at_)));
  has_abstained_ = false;
  reductions_.restart(control_link(), started.pieces);
  for (size_t shard = 0; shard < control_link(); ++shard) send_pieces(shard);
  send_lookups(journal_.deferred_lookups);
  if (is_round_answered_) return;

  outcome_ = {};
  after_flush_.reset();
  if (is_behind) {
    for (size_t shard = 0; shard < control_link(); ++shard)
      send(shard, msg::Fetch{.round = round_, .repeats = true});
    return begin_waiting(Phase::kInRound, now_);
  }
  for (OutgoingChunk& chunk : journal_.chunks()) line_up(std::move(chunk));
  send_rows(journal_.rows);
  if (awaits_adoption_ && started.snapshot == snapshots_) return end_wait();
  for (const RoundJournal::Entry& share : journal_.shares) share(*this);
  if (const RoundJournal::Entry call = journal_.call) call(*this);
}

// ---- Losing a run ----

bool Client::can_rejoin() const {
  // An open job's worker does so in a Client of its own, once it has started.
  return phase_ == Phase::kStarting || (phase_ < Phase::kLeaving && journal_.is_kept());
}

void Client::on_failure(size_t link, const msg::Failure& failure) {
  const Error error = error_from_peer(failure.code, failure.text);
  if (stage_ == Stage::kResting) return;
  if (!failure.rejoin || !can_rejoin())
    return link == control_link() ? stop(leaving_because_.value_or(error)) : abort(error, now_);
  continuation_.is_saved = continuation_.is_saved || failure.is_saved;
  link == control_link() ? rejoin(error) : leave_run(error);
}

void Client::on_server_lost(size_t link, const std::string& what) {
  const std::string when = is_process_group(spec_) ? "" : fmt::format(" at step {},", steps_);
  const PeerLostError why(
      fmt::format("{}:{} server {} {}", job_label(spec_), when, address_of(link), what));
  if (is_replicated(spec_) && can_rejoin()) {
    leave_run(why);
    // With the coordinator gone there is nobody to hear from.
    if (link == control_link() && now_ - links_[link].last_heard <= timeout_of(spec_)) rejoin(why);
    return;
  }
  abort(why, now_);
  if (link == control_link() && leaving_because_ && !stopped()) stop(*leaving_because_);
}

void Client::note_interruption(const Error& why) {
  if (is_joined()) {
    start_deadline_ = now_ + timeout_of(spec_);
    interrupted_at_ = joining_since_ = now_;
    effects_.notes.push_back(fmt::format("{} Now {} reconnects to the job.", why.what(),
                                         worker_label(request_.rank, request_.name)));
  }
  interruption_ = why;
  stage_since_ = now_;
}

// To close its links at once would pass for this worker's own death.
void Client::leave_run(const Error& why) {
  if (stage_ == Stage::kParting) return;
  note_interruption(why);
  stage_ = Stage::kParting;
  send_anyway(control_link(),
              msg::Abort{.code = why.exit_code(), .text = why.what(), .rejoin = true});
}

void Client::rejoin(const Error& why) {
  note_interruption(why);
  epoch_ = Epoch::kNone;
  coordinator_waits_for_.clear();
  stage_ = Stage::kResting;
  next_tick_ = std::min(next_tick_, now_ + (now_ - joining_since_) / 4);
}

void Client::dial_all() {
  const size_t servers = spec_.addresses.size();
  stage_ = Stage::kHandshake;
  stage_since_ = now_;
  links_.assign(servers + 1, {});
  handshake_ = Handshake(servers);
  queues_.assign(servers, PushQueue(spec_.chunk_bytes));
  if (favours_first_layers_) favour_first_layers();
  map_ = {};
  started_.reset();
  preferred_.reset();
  question_.reset();
  effects_.dials.clear();
  for (size_t link = 0; link <= servers; ++link) effects_.dials.insert(link);
}

bool Client::tick_joining() {
  const Duration timeout = timeout_of(spec_);
  if (now_ >= start_deadline_) {
    abort(phase_ == Phase::kStarting
              ? Error(UnavailableError(fmt::format(
                    "{} has not started after {}: {}. Check that every server and worker is "
                    "running, and that all workers have the same SHARDSTEP_SERVERS and job name.",
                    job_label(spec_), format_duration(timeout), waiting_for())))
              : PeerLostError(fmt::format("{} has not gone on from step {} after {}: {}.",
                                          job_label(spec_), steps_, format_duration(timeout),
                                          waiting_for())),
          now_);
    return false;
  }
  report_waiting(now_);
  if (stage_ == Stage::kAttaching && is_replicated(spec_) &&
      now_ - links_[control_link()].last_heard > timeout / 2) {
    rejoin(PeerLostError(fmt::format("server {} has fallen silent", address_of(control_link()))));
  }
  if (stage_ == Stage::kParting &&
      now_ - stage_since_ >= std::min<Duration>(kFarewell, timeout / 4))
    rejoin(interruption_.value());
  if (stage_ == Stage::kResting) dial_all();
  if (std::exchange(turned_away_, false) && stage_ == Stage::kAttaching) {
    stage_ = Stage::kHandshake;  // It may have been told to ask another server.
    if (!is_replicated(spec_)) attach();
  }
  if (is_replicated(spec_)) choose_coordinator();
  return epoch_ != Epoch::kNone;
}

}  // namespace shardstep
