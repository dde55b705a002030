#include "server/node/node.h"

#include <algorithm>
#include <new>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "common/base/text.h"
#include "server/node/job_admin.h"
#include "server/node/roles.h"

namespace shardstep {
namespace {

/// The shard or backup of a run that knows `peer`.
template <typename Key, typename Copy>
Copy* copy_with(const std::map<Key, std::unique_ptr<Copy>>& copies, Epoch epoch, Peer peer) {
  for (auto next = copies.lower_bound({epoch, 0});
       next != copies.end() && next->first.first == epoch; ++next) {
    if (!next->second->finished() && next->second->has_peer(peer)) return next->second.get();
  }
  return nullptr;
}

Error shutdown_error(const JobSpec& spec, size_t place) {
  return PeerLostError(fmt::format("{}: server {} is shutting down, and is saving the last step.",
                                   job_label(spec), printable(spec.addresses[place])));
}

const JobSpec& checked_spec(const std::unique_ptr<JobSpec>& spec, uint32_t rank) {
  expect(spec != nullptr, "a request describes no job");
  validate(*spec);
  expect(is_open(*spec) || rank < spec->world_size, "a rank is not below the world size");
  return *spec;
}

}  // namespace

void Node::on_message(Peer from, Message message, Time now) {
  server_.now = now;
  if (const auto heard = last_heard_.find(from); heard != last_heard_.end()) heard->second = now;
  dispatch(from, message);
  settle();
}

void Node::dispatch(Peer from, Message& message) try {
  if (relay_.on_message(from, message)) {
    if (message.type() != wire::Body::Relay) next_tick_ = {};
    return;
  }
  if (const auto* heartbeat = message.as<msg::Heartbeat>()) {
    if (Coordinator* coordinator = find_role(coordinators_, message.epoch()))
      coordinator->on_heartbeat(from, *heartbeat);
    return;
  }
  if (message.as<msg::Hello>() != nullptr) {
    msg::Welcome welcome = {.server_id = options_.server_id,
                            .shm_listener = options_.shm_listener,
                            .revision = kWireRevision};
    server_.effects.sends.push_back({from, Message({}, std::move(welcome), message.payload())});
    return;
  }
  if (const auto* attach = message.as<msg::Attach>()) return on_attach(from, *attach);
  if (const auto* open = message.as<msg::Open>()) return on_open(from, message.epoch(), *open);
  if (const auto* request = message.as<msg::DeleteJob>()) return on_delete(from, request->name);
  if (const auto* request = message.as<msg::StopJob>()) return on_stop(from, *request);
  if (const auto* request = message.as<msg::ListFiles>())
    return list_files(server_, from, *request);
  if (const auto* request = message.as<msg::ReadFile>()) return read_file(server_, from, *request);
  if (message.as<msg::ListJobs>() != nullptr) return list_jobs(server_, from, running_jobs());

  if (JobStateMachine* role = role_for(from, message)) {
    role->on_message(from, message);
    const auto* shard = message.as<msg::Survey>() != nullptr ? dynamic_cast<Shard*>(role) : nullptr;
    if (shard != nullptr) drop_older_runs(*shard);
  } else if (message.as<msg::Register>() != nullptr) {
    const PeerLostError over("a job was over before this server could take part in it.");
    server_.effects.sends.push_back({from, Message(message.epoch(), to_failure(over))});
  } else {
    on_replica_message(from, message);
  }
  // Anything else for a job that is over is a straggler, whose sender has been told why.
} catch (const Error& error) {
  refuse(from, message.epoch(), error);
} catch (const std::bad_alloc&) {
  refuse(from, message.epoch(), UnavailableError("the server ran out of memory."));
}

JobStateMachine* Node::role_for(Peer from, const Message& message) const {
  const Epoch epoch = message.epoch();
  if (message.is(kForCoordinator)) return find_role(coordinators_, epoch);
  if (message.is(kForElection)) return find_role(elections_, epoch);
  if (Shard* shard = copy_with(shards_, epoch, from)) return shard;
  if (Backup* backup = copy_with(backups_, epoch, from)) return backup;
  Membership* membership = find_role(memberships_, epoch);
  const bool is_its = membership != nullptr && membership->election() == from;
  return is_its && message.as<msg::Poll>() == nullptr ? membership : nullptr;
}

void Node::on_attach(Peer from, const msg::Attach& request) {
  const JobSpec& spec = checked_spec(request.spec, request.rank);
  expect(is_replicated(spec) ? request.server < spec.addresses.size()
                             : request.server == 0 && spec.server_ids[0] == options_.server_id,
         "a worker attached to the wrong server");
  expect(!request.continuation || (!is_open(spec) && request.continuation->lineage != 0),
         "a worker continues a run that it cannot have had");
  if (!request.name.empty()) validate_name("worker", request.name);
  if (shutting_down_) {
    server_.effects.sends.push_back(
        {from, Message({}, msg::Busy{.why = "its first server is shutting down"})});
    return;
  }
  if (turns_away(from, request)) return;
  if (Coordinator* coordinator = role_of_job(coordinators_, spec.name)) {
    next_tick_ = {};  // So that those who wait hear who is still missing.
    return coordinator->attach(from, request);
  }
  if (is_replicated(spec)) return elect(from, request);
  next_tick_ = {};
  check_job_limit(spec, 0);
  const Epoch epoch{next_epoch_++};
  auto coordinator = std::make_unique<Coordinator>(server_, epoch, request);
  coordinator->attach(from, request);
  coordinators_[epoch] = std::move(coordinator);
}

void Node::on_open(Peer from, Epoch epoch, const msg::Open& request) {
  const JobSpec& spec = checked_spec(request.spec, 0);
  const CopyKey key(epoch, request.shard);
  if (is_host_seat(spec, request.seat) && find_role(shards_, key) == nullptr) {
    server_.effects.sends.push_back({from, Message(epoch, msg::Ended{})});
    return;
  }
  if (is_replicated(spec) && find_role(shards_, key) == nullptr) {
    msg::Failure over =
        to_failure(PeerLostError(fmt::format("{}: a server does not have shard {} of this run. It "
                                             "has been restarted, or the workers list "
                                             "the servers in different orders.",
                                             job_label(spec), request.shard)));
    over.rejoin = true;
    server_.effects.sends.push_back({from, Message(epoch, std::move(over))});
    return;
  }
  expect(is_replicated(spec) || (request.shard < spec.server_ids.size() &&
                                 spec.server_ids[request.shard] == options_.server_id),
         "a worker opened a shard on the wrong server");
  if (!shards_.contains(key)) {
    if (shutting_down_) throw shutdown_error(spec, request.shard);
    check_replicas(spec, request.generation);
    refuse_other_server_list(spec);
    check_job_limit(spec, request.shard);
    add_shard(epoch, spec, {}, request.shard);
    ++runs_;
    next_tick_ = {};
  }
  if (Shard* shard = find_role(shards_, key)) shard->open(from, request);
}

// Ranks whose lists begin with different servers reach different coordinators, and each would
// wait for the other. They meet here, as two jobs of one name.
void Node::refuse_other_server_list(const JobSpec& spec) {
  for (const auto& [key, shard] : shards_) {
    const JobSpec& other = shard->spec();
    if (other.name != spec.name || other.server_ids == spec.server_ids) continue;
    const std::string text = printable(fmt::format(
        "{}: one worker has the server list {} and another has {}. Every rank needs the same "
        "servers in the same order.",
        job_label(spec), fmt::join(other.addresses, ","), fmt::join(spec.addresses, ",")));
    if (!shard->started()) shard->abandon(MismatchError(text));
    throw MismatchError(text);
  }
}

// A coordinator has one run of a job at a time, so any other has lost its own.
void Node::drop_older_runs(const Shard& newest) {
  for (const auto& [key, shard] : shards_) {
    if (shard->epoch() == newest.epoch() || shard->finished() || !newest.started() ||
        shard->spec().name != newest.spec().name) {
      continue;
    }
    shard->abandon(PeerLostError(job_label(shard->spec()) + ": a new run has taken its place."));
  }
}

void Node::add_shard(Epoch epoch, const JobSpec& spec, const ShardMap& map, uint32_t index) {
  auto placement = std::make_shared<const Placement>(spec);
  const ShardBudget budget(spec, *placement, index, free_bytes(), options_.table_memory);
  const uint32_t place = server_of(map, index);
  // A job that is here already is not given up for want of memory. Its election has seen to the
  // room.
  if (!is_replicated(spec) || !parked_.all().contains(spec.name))
    check_memory(spec, place, budget.total);
  const Peer coordinator = place == map.coordinator
                               ? local_coordinator(index)
                               : server_.dial(spec.addresses[map.coordinator], false);
  shards_[{epoch, index}] = std::make_unique<Shard>(server_, epoch, spec, map, std::move(placement),
                                                    index, coordinator, budget, parked_);
}

void Node::on_bad_message(Peer from, const Error& error) {
  refuse(from, {}, error);
  settle();
}

void Node::refuse(Peer from, Epoch epoch, const Error& error) {
  server_.effects.notes.push_back({true, fmt::format("refused a request: {}", error.what()), true});
  ++refusals_;
  // Answering a server that we dialled could start an exchange of refusals without end.
  if (from < kFirstLocalPeer)
    server_.effects.sends.push_back({from, Message({}, to_failure(error))});
  const std::string what = fmt::format("was refused: {}", error.what());
  if (!is_local(from)) return lose(from, what);
  // All jobs share the local peers, and only this one is at fault.
  for (JobStateMachine* role : live_roles()) {
    if (role->epoch() == epoch && !role->finished()) role->on_peer_lost(from, what);
  }
}

void Node::on_disconnect(Peer peer) {
  lose(peer, "disconnected. Its process died, or its network did.");
  settle();
}

void Node::lose(Peer peer, const std::string& what) {
  for (JobStateMachine* role : live_roles()) {
    if (!role->finished()) role->on_peer_lost(peer, what);
  }
  relay_.on_peer_lost(peer, what);
}

void Node::on_task_done(ChunkTask task, Time now) {
  server_.now = now;
  const CopyKey key(task.epoch, task.shard);
  if (Shard* shard = find_role(shards_, key)) {
    shard->on_task_done(std::move(task));
  } else if (Backup* backup = find_role(backups_, key)) {
    backup->on_task_done(std::move(task));
  }
  settle();
}

void Node::on_io_task_done(const IoTask& io_task, Time now) {
  server_.now = now;
  if (!io_task.owner.expired()) io_task.then(io_task.failure);
  settle();
}

void Node::request_checkpoints(Time now) {
  server_.now = now;
  for (const auto& [key, shard] : shards_) shard->want_checkpoint();
  settle();
}

void Node::shut_down(Time now) {
  server_.now = now;
  shutting_down_ = true;
  for (const auto& [epoch, coordinator] : coordinators_) {
    coordinator->stop(shutdown_error(coordinator->spec(), coordinator->map().coordinator));
  }
  for (const auto& [key, shard] : shards_) {
    const Error why = shutdown_error(shard->spec(), server_of(shard->map(), shard->index()));
    if (!shard->started()) {
      shard->abandon(why);
    } else if (!shard->halted()) {
      shard->ask_to_stop(why);
    }
  }
  for (const auto& [epoch, election] : elections_) {
    if (!coordinators_.contains(epoch))
      election->abandon(shutdown_error(election->spec(), election->place()));
  }
  // A server without a shard has nothing that the others lack.
  for (const auto& [epoch, membership] : memberships_) {
    if (role_of_job(shards_, membership->spec().name) == nullptr && !coordinators_.contains(epoch))
      membership->resign(shutdown_error(membership->spec(), membership->place()));
  }
  settle();
}

void Node::suspect_disconnect() {
  next_tick_ = {};
  probe_interval_ = std::chrono::milliseconds(1);
}

// A heartbeat is also how a dropped connection is found: the shell's send fails.
void Node::on_tick(Time now) {
  if (now < next_tick().value_or(Time::max())) return;
  server_.now = now;
  next_tick_ = std::min({now + probe_interval_, relay_.on_tick(), parked_.expire()});
  probe_interval_ = std::min<Duration>(4 * probe_interval_, std::chrono::hours(1));
  std::unordered_map<Peer, Time> watched;
  for (JobStateMachine* role : live_roles()) {
    next_tick_ = std::min(next_tick_, now + heartbeat_interval(role->spec()));
    if (!role->finished()) role->on_tick();
    const msg::Heartbeat heartbeat = role->heartbeat();
    for (const Peer peer : role->peers()) {
      if (is_local(peer) || role->finished()) continue;
      const Time heard = watched[peer] = last_heard_.try_emplace(peer, now).first->second;
      if (now - heard > timeout_of(role->spec())) {
        role->on_peer_lost(peer, fmt::format("has been silent for {}. It is stopped or cut off.",
                                             format_duration(timeout_of(role->spec()))));
      } else {
        server_.effects.sends.push_back({peer, Message(role->epoch(), heartbeat)});
      }
    }
  }
  last_heard_ = std::move(watched);
  settle();
}

void Node::inspect(
    const std::function<void(Epoch, const ShardLayout&, const ShardContents&)>& visit) const {
  for (const auto& [key, shard] : shards_) {
    if (const ShardContents* contents = shard->newest())
      visit(key.first, shard->layout(), *contents);
  }
  for (const auto& [key, backup] : backups_) {
    if (const ShardContents* contents = backup->newest();
        contents && replicates_rounds(backup->spec()))
      visit(key.first, backup->layout(), *contents);
  }
}

std::optional<Time> Node::next_tick() const {
  return idle() && relay_.empty() && parked_.all().empty() ? std::nullopt
                                                           : std::optional(next_tick_);
}

void Node::settle() {
  auto& sends = server_.effects.sends;
  for (size_t i = 0; settle_replicas(), i < sends.size(); ++i) {
    if (!is_local(sends[i].peer)) continue;
    const Peer from = other_end(sends[i].peer);
    Message message = std::move(sends[i].message);  // dispatch() may grow `sends`.
    dispatch(from, message);
  }
  std::erase_if(sends, [](const Effects::Send& send) { return is_local(send.peer); });
  const auto finished = [](const auto& entry) { return entry.second->finished(); };
  std::erase_if(elections_, finished);
  std::erase_if(memberships_, finished);
  std::erase_if(coordinators_, finished);
  std::erase_if(shards_, finished);
  std::erase_if(backups_, finished);
  if (shutting_down_) parked_.clear();
}

std::vector<JobStateMachine*> Node::live_roles() const {
  std::vector<JobStateMachine*> roles;
  const auto add = [&](const auto& some) {
    for (const auto& [key, role] : some) {
      if (!role->finished()) roles.push_back(role.get());
    }
  };
  add(coordinators_);
  add(elections_);
  add(shards_);
  add(backups_);
  add(memberships_);
  return roles;
}

}  // namespace shardstep
