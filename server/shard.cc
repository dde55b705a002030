#include "server/shard.h"

#include <fmt/format.h>

#include "common/text.h"

namespace shardstep {

Shard::Shard(JobKey key, JobSpec job, std::shared_ptr<const Placement> placement, uint32_t index,
             Peer coordinator, Effects& effects)
    : JobRole(key, std::move(job), effects),
      index_(index),
      coordinator_(coordinator),
      reserved_bytes_(ShardStore::bytes_needed(spec(), *placement, index)),
      workers_(spec().world_size),
      credit_owed_(spec().world_size),
      store_(spec(), std::move(placement), index, *this) {
  note(fmt::format("holding shard {} of {}, with {} reserved", index, spec().addresses.size(),
                   format_bytes(reserved_bytes_)));
}

void Shard::open(Peer worker, const msg::Open& request) {
  expect(!started_ && request.shard == index_ && !first_difference(spec(), 0, *request.spec, 0),
         "a worker opened a shard of another job");
  workers_.seat(request.rank, worker);
  started_ = workers_.full();
  send(coordinator_,
       msg::Register{.shard = index_, .workers = static_cast<uint32_t>(workers_.seated())});
}

std::vector<Peer> Shard::peers() const {
  std::vector<Peer> peers = workers_.peers();
  peers.push_back(coordinator_);
  return peers;
}

void Shard::on_message(Peer from, Message& message) {
  if (from == coordinator_) {
    on_coordinator_message(message);
  } else if (const auto slot = workers_.seat_of(from)) {
    on_worker_message(from, *slot, message);
  }
}

void Shard::on_coordinator_message(Message& message) {
  if (auto* decision = message.as<msg::Decision>()) {
    store_.on_decision(std::move(*decision));
  } else if (const auto* norm = message.as<msg::Norm>()) {
    store_.on_norm(*norm);
  } else if (message.as<msg::End>() != nullptr) {
    send(coordinator_, msg::Ended{});
    leave();
  } else if (const auto* failure = message.as<msg::Failure>()) {
    if (index_ != 0) {
      effects().notes.push_back({true, error_from_peer(failure->code, failure->text).what()});
    }
    leave();
  } else {
    expect(false, "a coordinator sent a message that is not for a shard");
  }
}

void Shard::on_worker_message(Peer from, uint32_t slot, Message& message) {
  if (const auto* push = message.as<msg::Push>()) {
    // Credit comes back on arrival. If a chunk held it until it was stepped, a worker could run
    // out before its last chunk, and the step would never come.
    credit_owed_[slot] += message.payload().size();
    if (credit_owed_[slot] >= credit_window(spec()) / 4) {
      send(from, msg::Credit{.bytes = std::exchange(credit_owed_[slot], 0)});
    }
    store_.on_push(slot, *push, message.payload());
  } else if (const auto* fetch = message.as<msg::Fetch>()) {
    send(from, store_.fetch(slot, *fetch));
  } else {
    expect(false, "a worker sent a message that is not for a shard");
  }
}

void Shard::on_task_done(ChunkTask task) {
  try {
    store_.on_task_done(std::move(task));
  } catch (const Error& error) {
    fail({error.code(), labelled(fmt::format("server {} gave up: {}", address(), error.what()))});
  }
}

void Shard::on_peer_lost(Peer peer, const std::string& what) {
  if (peer == coordinator_) {
    fail(PeerLostError(labelled(fmt::format("server {} reports that the coordinator at {} {}",
                                            address(), printable(spec().addresses[0]), what))));
  } else if (const auto slot = workers_.seat_of(peer)) {
    workers_.vacate(*slot);
    send(coordinator_, msg::WorkerLost{.rank = *slot, .text = what});
    // A dead coordinator would only show at the timeout, and the job's memory is wanted sooner.
    if (workers_.seated() == 0) fail(PeerLostError(labelled("every worker has left.")));
  }
}

void Shard::fail(const Error& error) {
  if (index_ != 0) effects().notes.push_back({true, error.what()});
  send(coordinator_, msg::Abort{.code = error.exit_code(), .text = error.what()});
  leave();
}

void Shard::leave() {
  if (coordinator_ != kLocalCoordinator) effects().hangups.push_back(coordinator_);
  set_finished();
}

std::string Shard::address() const { return printable(spec().addresses[index_]); }

void Shard::run(ChunkTask task) {
  task.job = key();
  effects().tasks.push_back(std::move(task));
}

void Shard::send_to_slot(uint32_t slot, const msg::Data& data, const Bytes& payload) {
  if (const auto worker = workers_.at(slot)) send(*worker, data, payload);
}

void Shard::report(msg::PartialNorm norm) { send(coordinator_, std::move(norm)); }

void Shard::finish(const msg::Done& done) {
  for (const Peer worker : workers_.peers()) send(worker, done);
}

}  // namespace shardstep
