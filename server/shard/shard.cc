#include "server/shard/shard.h"

#include <fmt/format.h>

#include "common/base/text.h"
#include "server/protocol/message_checks.h"

namespace shardstep {

Shard::Shard(ServerContext& server, Epoch epoch, JobSpec job, ShardMap map,
             std::shared_ptr<const Placement> placement, uint32_t index, Peer coordinator,
             const ShardBudget& budget, ParkedCopies& parked)
    : JobStateMachine(server, epoch, std::move(job), std::move(map)),
      context_{out(),
               spec(),
               {out().shared_spec(), std::move(placement), index,
                parked.pool_for(spec().name, index), server.outbound_pool()},
               coordinator,
               PeerTable::for_workers(spec(), hosts_of(spec()).size()),
               [this](const std::function<void()>& work) { guarded(work); }},
      budget_(budget),
      rows_(context_, budget.for_rows),
      sync_(context_, rows_, [this] { save_when_ready(); }),
      checkpointer_(out(), context_.layout, coordinator),
      handover_(context_, sync_, rows_, parked) {
  out().note(fmt::format("holding shard {} of {}, with {} reserved", index, spec().addresses.size(),
                         format_bytes(budget.total)));
}

msg::Heartbeat Shard::heartbeat() const {
  msg::Heartbeat heartbeat;
  heartbeat.busy_us = context_.busy.total(out().now()) / std::chrono::microseconds(1);
  return heartbeat;
}

void Shard::on_tick() {
  // Node sends heartbeats only to other processes.
  if (is_local(context_.coordinator)) tell_coordinator(heartbeat());
}

ShardStatus Shard::status() const {
  return {.index = index(),
          .reserved_bytes = reserved_bytes(),
          .received_bytes = received_bytes_,
          .sent_bytes = context_.sent_bytes,
          .waiting_for = halted_ ? "" : sync_.waiting_for()};
}

void Shard::open(Peer worker, const msg::Open& request) {
  const bool is_host = is_host_seat(spec(), request.seat);
  if (halted_ && is_host) out().send(worker, msg::Ended{});
  if (halted_) return;  // The coordinator has told the workers why.
  expect((started_ == is_host || is_open(spec())) && request.shard == index() &&
             !first_difference(spec(), "", *request.spec, ""),
         "a worker opened a shard of another job");
  context_.workers.seat(request.seat, worker);
  identities_[request.seat] = request.identity;
  if (started_) return;
  tell_coordinator(msg::Register{.shard = index(),
                                 .workers = static_cast<uint32_t>(context_.workers.seated()),
                                 .window = budget_.window});
}

std::vector<Peer> Shard::peers() const {
  std::vector<Peer> peers = context_.workers.peers();
  peers.push_back(context_.coordinator);
  for (const BackupLinks::Link& link : context_.backups.links()) peers.push_back(link.peer);
  return peers;
}

bool Shard::has_peer(Peer peer) const {
  return peer == context_.coordinator || context_.workers.seat_of(peer) ||
         context_.backups.find(peer) != nullptr;
}

void Shard::on_message(Peer from, Message& message) {
  if (from == context_.coordinator) {
    on_coordinator_message(message);
  } else if (const auto seat = context_.workers.seat_of(from); seat && started_ && !halted_) {
    on_worker_message(*seat, message);
  } else if (context_.backups.find(from) != nullptr) {
    on_backup_message(from, message);
  }
}

void Shard::on_backup_message(Peer from, const Message& message) {
  if (const auto* answer = message.as<msg::Written>()) return mirror_.on_written(from, *answer);
  expect(message.as<msg::Replicated>() != nullptr, "a backup's message is not for its primary");
  context_.backups.on_replicated(from);
}

void Shard::on_worker_message(uint32_t seat, Message& message) {
  if (spec().mode == Mode::Async && !async_ && sync_.created()) {
    async_.emplace(context_, rows_, sync_.take_contents());
  }
  received_bytes_ += message.payload().size();
  if (const auto* share = message.as<msg::Reduce>())
    return reducer_.add(seat, *share, message.payload());
  if (const auto* joined = message.as<msg::Abstain>()) return reducer_.abstain(seat, joined->below);
  if (const auto* chunk = message.as<msg::SnapshotChunk>())
    return snapshots_.add(seat, *chunk, message.payload());
  if (const auto* run = message.as<msg::StateRun>())
    return guarded([&] { snapshots_.add(seat, *run, message.payload()); });
  const auto* lookup = message.as<msg::Lookup>();
  const auto* fetch = message.as<msg::Fetch>();
  if (fetch != nullptr || (lookup != nullptr && !lookup->deferred)) {
    constexpr uint32_t kMostUnanswered = 8;
    expect(++context_.unanswered[seat] <= kMostUnanswered,
           "a worker reads without waiting for answers");
  }
  if (lookup != nullptr) return rows_.look_up(seat, *lookup, message.payload());
  expect(fetch == nullptr ||
             fetch->array < static_cast<int>(spec().ema_decay != 0 ? kStoredArrays : kStateArrays),
         "a fetch names an unknown state array");
  // Credit comes back on arrival. If a chunk held it until it was stepped, a worker could run out
  // before its last chunk, and the step would never come.
  if (const auto* push = message.as<msg::Push>(); push != nullptr && push->wants_credit) {
    context_.tell(seat, msg::Credit{});
  }
  // Pushes can be ahead of the Fold that makes room for them, but not without bound.
  if (budget_.window < spec().world_size && sync_.staged_bytes() > budget_.total &&
      message.as<msg::Push>() != nullptr) {
    throw PeerLostError(
        out().labelled(fmt::format("server {} has no room for more slots.", address())));
  }
  store().on_worker_message(seat, identities_.at(seat), message);
}

void Shard::on_coordinator_message(Message& message) {
  if (auto* decision = message.as<msg::Decision>()) {
    expect(!async_, "a decision came for an asynchronous job");
    if (!halted_) sync_.on_decision(std::move(*decision));
  } else if (auto* fold = message.as<msg::Fold>()) {
    if (!halted_) sync_.on_fold(std::move(*fold));
  } else if (const auto* norm = message.as<msg::Norm>()) {
    if (!halted_) sync_.on_norm(*norm);
  } else if (auto* adoption = message.as<msg::AdoptSnapshot>()) {
    guarded([&] { adopt(std::move(*adoption)); });
  } else if (message.as<msg::Halt>() != nullptr) {
    halt();
  } else if (auto* description = message.as<msg::Describe>()) {
    context_.backups.send(*description);
    handover_.describe(std::move(*description));
  } else if (const auto* request = message.as<msg::Begin>()) {
    begin(*request);
  } else if (const auto* end = message.as<msg::End>()) {
    parks_ = false;
    handover_.on_end(*end);
    context_.backups.send(*end);
    tell_coordinator(msg::Ended{});
    leave();
  } else if (const auto* failure = message.as<msg::Failure>()) {
    if (!is_local(context_.coordinator)) out().log(error_from_peer(failure->code, failure->text));
    leave();
  } else {
    expect(on_checkpoint_message(message), "a coordinator sent a message that is not for a shard");
  }
}

void Shard::begin(const msg::Begin& request) {
  expect(context_.backups.empty(), "a run has begun twice");
  started_ = true;
  handover_.begin(request);
  const auto answer = [this](const std::string& /*why_unseeded*/) {
    is_saving_ = false;
    msg::Loaded loaded;
    if (const msg::Describe* description = handover_.description())
      loaded.description = boxed(*description);
    tell_coordinator(std::move(loaded));
  };
  // A backup that lacks the part, or whose part is cut otherwise, waits for the next checkpoint.
  const bool has_loaded =
      request.source == wire::Source::Checkpoint && sync_.created() && replicates_rounds(spec());
  expect(!std::exchange(is_saving_, true), "a run begins out of turn");
  context_.backups.connect(index(), request,
                           [this, answer, has_loaded, position = *request.position] {
                             if (!has_loaded) return answer({});
                             mirror_.seed(position);
                             mirror_.load(checkpointer_.loaded(), answer);
                           });
}

void Shard::adopt(msg::AdoptSnapshot adoption) {
  const ShardContents* last = newest();
  expect(last != nullptr && !sync_.is_in_round(), "a snapshot is out of turn");
  snapshots_.forward(adoption);
  const bool keep = adoption.keep;
  const std::vector<uint32_t> seats = adoption.seats;
  sync_.adopt(snapshots_.take(std::move(adoption), *last), keep, seats);
}

bool Shard::on_checkpoint_message(Message& message) {
  if (message.as<msg::Survey>() != nullptr) {
    started_ = true;
    checkpointer_.survey();
  } else if (const auto* load = message.as<msg::Load>()) {
    load->continues ? checkpointer_.load_more(*load)
                    : checkpointer_.load(*load, rows_.make_engine());
  } else if (const auto* move = message.as<msg::Move>()) {
    checkpointer_.add(*move, message.payload());
  } else if (message.as<msg::Seal>() != nullptr) {
    checkpointer_.seal([this](LoadedShard restored) {
      guarded([&] {
        sync_.install(std::move(restored.contents), !restored.imported);
        rows_.install(std::move(restored.rows));
      });
    });
  } else if (auto* save = message.as<msg::Save>()) {
    expect(!std::exchange(is_saving_, true) && save->name && save->progress &&
               (store().contents(save->version) != nullptr || save->version > store().version()),
           "a version that is gone is to be saved");
    if (save->index) check_state(spec(), 0, save->index.get());
    handover_.on_save(save->name->serial);
    pending_save_ = std::move(*save);
    save_when_ready();
  } else if (const auto* mark = message.as<msg::Mark>()) {
    expect(!std::exchange(is_saving_, true), "a mark is out of turn");
    handover_.on_mark(*mark);
    checkpointer_.mark(*mark, [this, request = *mark](const std::string& error) {
      mirror_.mark(request, error, answer_saved());
    });
  } else {
    return false;
  }
  return true;
}

void Shard::save_when_ready() {
  if (!pending_save_) return;
  const msg::Save request = *pending_save_;
  const ShardContents* contents = store().contents(request.version);
  if (contents == nullptr && !halted_) return;
  pending_save_.reset();
  if (contents == nullptr) return answer_saved()("the step was not finished.");
  const std::vector<Savepoint>& savepoints = sync_.savepoints();
  if (request.seeds && !savepoints.empty() && savepoints.back().position.version == request.version)
    mirror_.seed(savepoints.back().position);
  auto mirror = [this, request](const std::string& error) {
    mirror_.copy(request, error, answer_saved());
  };
  rows_.snapshot(sync_.is_restore_point(request.version),
                 [this, request, mirror = std::move(mirror),
                  contents = *contents](std::shared_ptr<RowSnapshot> rows) mutable {
                   checkpointer_.save(request, std::move(contents), std::move(rows),
                                      std::move(mirror),
                                      [this](const Error& why) { on_rows_lost(why); });
                 });
}

PartMirror::Then Shard::answer_saved() {
  return [this](const std::string& error) {
    is_saving_ = false;
    tell_coordinator(msg::Saved{.error = error});
  };
}

void Shard::on_rows_lost(const Error& why) {
  parks_ = false;
  abandon(DataError(out().labelled(
      fmt::format("server {} has lost rows, so the next run resumes from the newest checkpoint: {}",
                  address(), why.what()))));
}

void Shard::stop_working() {
  if (std::exchange(halted_, true)) return;
  for (const auto& [seat, peer] : context_.workers.by_seat()) {
    if (is_host_seat(spec(), seat)) out().send(peer, msg::Ended{});
  }
}

void Shard::halt() {
  stop_working();
  save_when_ready();
  tell_coordinator(msg::Halted{.version = store().version()});
}

void Shard::on_task_done(ChunkTask task) {
  context_.busy.end(out().now());
  guarded([&] {
    task.kind == ChunkTask::Kind::kReduce ? reducer_.on_task_done(task)
                                          : store().on_task_done(std::move(task));
  });
}

void Shard::guarded(const std::function<void()>& work) {
  const auto give_up = [&](const Error& error) {
    parks_ = false;
    stop_working();
    abort({error.code(),
           out().labelled(fmt::format("server {} gave up: {}", address(), error.what()))});
  };
  try {
    if (!halted_) work();
  } catch (const Error& error) {
    give_up(error);
  } catch (const std::bad_alloc&) {
    give_up(UnavailableError("it ran out of memory."));
  }
}

void Shard::on_peer_lost(Peer peer, const std::string& what) {
  if (peer == context_.coordinator) {
    abandon(
        PeerLostError(out().labelled(fmt::format("server {} reports that the coordinator at {} {}",
                                                 address(), out().coordinator_address(), what))));
  } else if (const BackupLinks::Link* backup = context_.backups.find(peer)) {
    abandon(PeerLostError(
        out().labelled(fmt::format("server {} {}", out().address_at(backup->place), what))));
  } else if (const auto seat = context_.workers.seat_of(peer)) {
    context_.workers.vacate(*seat);
    identities_.erase(*seat);
    context_.unanswered.erase(*seat);
    store().on_worker_gone(*seat);
    rows_.forget(*seat);
    if (!is_host_seat(spec(), *seat)) {
      tell_coordinator(msg::WorkerLost{.rank = *seat, .text = what});
      reducer_.on_worker_gone(*seat);
    } else if (!halted_) {
      const std::string name = quote(hosts_of(spec()).at(*seat - spec().world_size));
      abort(PeerLostError(out().labelled(fmt::format("the host of {} {}", name, what))));
    }
    // The coordinator may be out of reach, and there is nothing to save yet.
    if (!started_ && context_.workers.seated() == 0) {
      abandon(PeerLostError(out().labelled("every worker has left.")));
    }
  }
}

void Shard::abort(const Error& error, bool can_go_on) {
  if (!is_local(context_.coordinator)) out().log(error);
  tell_coordinator(
      msg::Abort{.code = error.exit_code(),
                 .text = error.what(),
                 .between_rounds = can_go_on,
                 .rejoin = is_replicated(spec()) && error.code() == ExitCode::kRunAgain});
}

void Shard::abandon(const Error& error) {
  abort(error);
  tell_coordinator(msg::Ended{});  // So that the coordinator does not wait for it to save.
  leave();
}

void Shard::leave() {
  stop_working();
  out().server().hang_up(context_.coordinator);
  context_.backups.hang_up();
  if (parks_) handover_.park(reserved_bytes());
  rows_.close();
  set_finished();
}

std::string Shard::address() const { return out().address_of(index()); }

}  // namespace shardstep
