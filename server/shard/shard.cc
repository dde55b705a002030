#include "server/shard/shard.h"

#include <fmt/format.h>

#include "common/base/text.h"
#include "server/protocol/message_checks.h"

namespace shardstep {

Shard::Shard(ServerContext& server, Epoch epoch, JobSpec job,
             std::shared_ptr<const Placement> placement, uint32_t index, Peer coordinator,
             const ShardBudget& budget)
    : JobStateMachine(server, epoch, std::move(job)),
      context_{
          out(),
          spec(),
          {out().shared_spec(), std::move(placement), index, BytePool(), server.outbound_pool()},
          coordinator,
          PeerTable::for_workers(spec(), hosts_of(spec()).size()),
          [this](const std::function<void()>& work) { guarded(work); }},
      budget_(budget),
      rows_(context_, budget.for_rows),
      sync_(context_, rows_, [this] { save_when_ready(); }),
      checkpointer_(out(), context_.layout, coordinator) {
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
  if (context_.coordinator == kLocalCoordinator) tell_coordinator(heartbeat());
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
  return peers;
}

void Shard::on_message(Peer from, Message& message) {
  if (from == context_.coordinator) {
    on_coordinator_message(message);
  } else if (const auto seat = context_.workers.seat_of(from); seat && started_ && !halted_) {
    on_worker_message(*seat, message);
  }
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
  } else if (message.as<msg::End>() != nullptr) {
    tell_coordinator(msg::Ended{});
    leave();
  } else if (const auto* failure = message.as<msg::Failure>()) {
    if (index() != 0) out().log(error_from_peer(failure->code, failure->text));
    leave();
  } else {
    expect(on_checkpoint_message(message), "a coordinator sent a message that is not for a shard");
  }
}

void Shard::adopt(msg::AdoptSnapshot adoption) {
  const ShardContents* last = newest();
  const auto is_set = [](const ChunkValues& values) { return !values.weights.empty(); };
  expect(steps_on_workers(spec()) && last != nullptr &&
             std::all_of(last->values.begin(), last->values.end(), is_set),
         "a snapshot is out of turn");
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
    expect(!pending_save_ && save->name && save->progress &&
               (store().contents(save->version) != nullptr || save->version > store().version()),
           "a version that is gone is to be saved");
    if (save->index) check_state(spec(), 0, save->index.get());
    pending_save_ = std::move(*save);
    save_when_ready();
  } else if (const auto* mark = message.as<msg::Mark>()) {
    checkpointer_.mark(*mark);
  } else {
    return false;
  }
  return true;
}

void Shard::save_when_ready() {
  if (!pending_save_) return;
  const msg::Save request = *pending_save_;
  const ShardContents* contents = store().contents(request.version);
  if (contents == nullptr) return;
  pending_save_.reset();
  rows_.snapshot(sync_.is_restore_point(request.version),
                 [this, request, contents = *contents](std::shared_ptr<RowSnapshot> rows) mutable {
                   checkpointer_.save(request, std::move(contents), std::move(rows),
                                      [this](const Error& why) { on_rows_lost(why); });
                 });
}

void Shard::on_rows_lost(const Error& why) {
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
  if (std::exchange(pending_save_, std::nullopt)) {
    tell_coordinator(msg::Saved{.error = "the step was not finished."});
  }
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
    abandon(PeerLostError(
        out().labelled(fmt::format("server {} reports that the coordinator at {} {}", address(),
                                   printable(spec().addresses[0]), what))));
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
  if (index() != 0) out().log(error);
  tell_coordinator(
      msg::Abort{.code = error.exit_code(), .text = error.what(), .between_rounds = can_go_on});
}

void Shard::abandon(const Error& error) {
  abort(error);
  tell_coordinator(msg::Ended{});  // So that the coordinator does not wait for it to save.
  leave();
}

void Shard::leave() {
  stop_working();
  if (context_.coordinator != kLocalCoordinator)
    out().server().effects.hangups.push_back(context_.coordinator);
  rows_.close();
  set_finished();
}

std::string Shard::address() const { return printable(spec().addresses[index()]); }

}  // namespace shardstep
