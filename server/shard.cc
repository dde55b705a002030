#include "server/shard.h"

#include <fmt/format.h>

#include "common/text.h"

namespace shardstep {

Shard::Shard(Host& host, Epoch epoch, JobSpec job, std::shared_ptr<const Placement> placement,
             uint32_t index, Peer coordinator)
    : JobRole(host, epoch, std::move(job)),
      share_{out().shared_spec(), std::move(placement), index},
      coordinator_(coordinator),
      reserved_bytes_(ShardStore::bytes_needed(spec(), *share_.placement, index)),
      workers_(spec().world_size),
      credit_owed_(spec().world_size),
      store_(share_, *this),
      archivist_(out(), share_, coordinator) {
  out().note(fmt::format("holding shard {} of {}, with {} reserved", index, spec().addresses.size(),
                         format_bytes(reserved_bytes_)));
}

void Shard::open(Peer worker, const msg::Open& request) {
  expect(
      !started_ && request.shard == share_.shard && !first_difference(spec(), 0, *request.spec, 0),
      "a worker opened a shard of another job");
  workers_.seat(request.rank, worker);
  out().send(coordinator_, msg::Register{.shard = share_.shard,
                                         .workers = static_cast<uint32_t>(workers_.seated())});
}

std::vector<Peer> Shard::peers() const {
  std::vector<Peer> peers = workers_.peers();
  peers.push_back(coordinator_);
  return peers;
}

void Shard::on_message(Peer from, Message& message) {
  if (from == coordinator_) {
    on_coordinator_message(message);
  } else if (const auto slot = workers_.seat_of(from); slot && !halted_) {
    on_worker_message(from, *slot, message);
  }
}

void Shard::on_coordinator_message(Message& message) {
  if (auto* decision = message.as<msg::Decision>()) {
    if (!halted_) store_.on_decision(std::move(*decision));
  } else if (const auto* norm = message.as<msg::Norm>()) {
    if (!halted_) store_.on_norm(*norm);
  } else if (message.as<msg::Halt>() != nullptr) {
    halt();
  } else if (message.as<msg::End>() != nullptr) {
    out().send(coordinator_, msg::Ended{});
    leave();
  } else if (const auto* failure = message.as<msg::Failure>()) {
    if (share_.shard != 0) out().log(error_from_peer(failure->code, failure->text));
    leave();
  } else {
    expect(on_checkpoint_message(message), "a coordinator sent a message that is not for a shard");
  }
}

bool Shard::on_checkpoint_message(Message& message) {
  if (message.as<msg::Survey>() != nullptr) {
    started_ = true;
    archivist_.survey();
  } else if (const auto* load = message.as<msg::Load>()) {
    archivist_.load(*load);
  } else if (const auto* move = message.as<msg::Move>()) {
    archivist_.add(*move, message.payload());
  } else if (message.as<msg::Seal>() != nullptr) {
    archivist_.seal([this](Contents contents) { store_.install(std::move(contents)); });
  } else if (auto* save = message.as<msg::Save>()) {
    expect(!pending_save_ && save->name && save->progress &&
               (store_.contents(save->version) != nullptr || save->version > store_.version()),
           "a version that is gone is to be saved");
    pending_save_ = std::move(*save);
    save_when_ready();
  } else if (const auto* mark = message.as<msg::Mark>()) {
    archivist_.mark(*mark);
  } else {
    return false;
  }
  return true;
}

void Shard::save_when_ready() {
  if (!pending_save_) return;
  if (const Contents* contents = store_.contents(pending_save_->version)) {
    archivist_.save(*pending_save_, *contents);
    pending_save_.reset();
  }
}

void Shard::halt() {
  halted_ = true;
  workers_ = Roster(0);
  if (std::exchange(pending_save_, std::nullopt)) {
    out().send(coordinator_, msg::Saved{.error = "the step was not finished."});
  }
  out().send(coordinator_, msg::Halted{.version = store_.version()});
}

void Shard::on_worker_message(Peer from, uint32_t slot, Message& message) {
  if (const auto* push = message.as<msg::Push>()) {
    // Credit comes back on arrival. If a chunk held it until it was stepped, a worker could run
    // out before its last chunk, and the step would never come.
    credit_owed_[slot] += message.payload().size();
    if (credit_owed_[slot] >= credit_window(spec()) / 4) {
      out().send(from, msg::Credit{.bytes = std::exchange(credit_owed_[slot], 0)});
    }
    store_.on_push(slot, *push, message.payload());
  } else if (const auto* fetch = message.as<msg::Fetch>()) {
    out().send(from, store_.fetch(slot, *fetch));
  } else {
    expect(false, "a worker sent a message that is not for a shard");
  }
}

void Shard::on_task_done(ChunkTask task) {
  try {
    if (!halted_) store_.on_task_done(std::move(task));
  } catch (const Error& error) {
    halted_ = true;
    abort({error.code(),
           out().labelled(fmt::format("server {} gave up: {}", address(), error.what()))});
  }
}

void Shard::on_peer_lost(Peer peer, const std::string& what) {
  if (peer == coordinator_) {
    abandon(PeerLostError(
        out().labelled(fmt::format("server {} reports that the coordinator at {} {}", address(),
                                   printable(spec().addresses[0]), what))));
  } else if (const auto slot = workers_.seat_of(peer)) {
    workers_.vacate(*slot);
    out().send(coordinator_, msg::WorkerLost{.rank = *slot, .text = what});
    // The coordinator may be out of reach, and there is nothing to save yet.
    if (!started_ && workers_.seated() == 0) {
      abandon(PeerLostError(out().labelled("every worker has left.")));
    }
  }
}

void Shard::abort(const Error& error) {
  if (share_.shard != 0) out().log(error);
  out().send(coordinator_, msg::Abort{.code = error.exit_code(), .text = error.what()});
}

void Shard::abandon(const Error& error) {
  abort(error);
  // So that the coordinator does not wait for it to save.
  out().send(coordinator_, msg::Ended{});
  leave();
}

void Shard::leave() {
  if (coordinator_ != kLocalCoordinator) out().host().effects.hangups.push_back(coordinator_);
  set_finished();
}

std::string Shard::address() const { return printable(spec().addresses[share_.shard]); }

void Shard::run(ChunkTask task) {
  task.epoch = epoch();
  out().host().effects.tasks.push_back(std::move(task));
}

void Shard::send_to_slot(uint32_t slot, const msg::Data& data, const Bytes& payload) {
  if (const auto worker = workers_.at(slot)) out().send(*worker, data, payload);
}

void Shard::report(msg::PartialNorm norm) { out().send(coordinator_, std::move(norm)); }

void Shard::finish(const msg::Done& done) {
  for (const Peer worker : workers_.peers()) out().send(worker, done);
  save_when_ready();
}

}  // namespace shardstep
