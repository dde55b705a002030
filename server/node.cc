#include "server/node.h"

#include <algorithm>
#include <new>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "common/text.h"

namespace shardstep {
namespace {

constexpr uint64_t kFirstEpoch = 1;

bool is_local(Peer peer) { return peer == kLocalCoordinator || peer == kLocalShard; }

/// The role for exactly this job and epoch, if it is still going.
template <typename Role>
Role* find_role(const std::map<uint64_t, std::unique_ptr<Role>>& roles, JobKey key) {
  const auto found = roles.find(key.id);
  const bool live =
      found != roles.end() && found->second->key() == key && !found->second->finished();
  return live ? found->second.get() : nullptr;
}

bool is_for_coordinator(wire::Body type) {
  using wire::Body;
  return type == Body::Commit || type == Body::Abort || type == Body::Register ||
         type == Body::WorkerLost || type == Body::PartialNorm || type == Body::Ended;
}

const JobSpec& checked_spec(const std::unique_ptr<JobSpec>& spec, uint32_t rank) {
  expect(spec != nullptr, "a request describes no job");
  validate(*spec);
  expect(rank < spec->world_size, "a rank is not below the world size");
  return *spec;
}

}  // namespace

void Node::on_message(Peer from, Message message, Time now) {
  if (const auto heard = last_heard_.find(from); heard != last_heard_.end()) heard->second = now;
  dispatch(from, message);
  settle();
}

void Node::dispatch(Peer from, Message& message) try {
  if (message.as<msg::Heartbeat>() != nullptr) return;
  if (message.as<msg::Hello>() != nullptr) {
    effects_.sends.push_back({from, Message({}, msg::Welcome{.server_id = options_.server_id})});
    return;
  }
  if (const auto* attach = message.as<msg::Attach>()) return on_attach(from, *attach);
  if (const auto* open = message.as<msg::Open>()) return on_open(from, message.job(), *open);

  JobRole* role = find_role(shards_, message.job());
  if (is_for_coordinator(message.type())) role = find_role(coordinators_, message.job());
  if (role != nullptr) {
    role->on_message(from, message);
  } else if (message.as<msg::Register>() != nullptr) {
    const PeerLostError over("a job was over before this server could join it.");
    effects_.sends.push_back({from, Message(message.job(), to_failure(over))});
  }
  // Anything else for a job that is over is a straggler, whose sender has been told why.
} catch (const Error& error) {
  refuse(from, message.job(), error);
} catch (const std::bad_alloc&) {
  refuse(from, message.job(), UnavailableError("the server ran out of memory."));
}

void Node::on_attach(Peer from, const msg::Attach& request) {
  const JobSpec& spec = checked_spec(request.spec, request.rank);
  expect(spec.server_ids[0] == options_.server_id, "a worker attached to the wrong server");
  next_tick_ = {};  // So that those who wait hear who is still missing.
  for (const auto& [id, coordinator] : coordinators_) {
    if (coordinator->spec().name == spec.name) return coordinator->attach(from, request);
  }
  const JobKey key{next_job_id_++, kFirstEpoch};
  auto coordinator = std::make_unique<Coordinator>(key, spec, request.rank, effects_);
  coordinator->attach(from, request);
  coordinators_[key.id] = std::move(coordinator);
}

void Node::on_open(Peer from, JobKey key, const msg::Open& request) {
  const JobSpec& spec = checked_spec(request.spec, request.rank);
  expect(request.shard < spec.server_ids.size() &&
             spec.server_ids[request.shard] == options_.server_id,
         "a worker opened a shard on the wrong server");
  if (!shards_.contains(key.id)) {
    refuse_other_server_list(spec);
    shards_.emplace(key.id, make_shard(key, request));
    next_tick_ = {};
  }
  if (Shard* shard = find_role(shards_, key)) shard->open(from, request);
}

// Ranks whose lists begin with different servers reach different coordinators, and each would
// wait for the other. They meet here, as two jobs of one name.
void Node::refuse_other_server_list(const JobSpec& spec) {
  for (const auto& [id, shard] : shards_) {
    const JobSpec& other = shard->spec();
    if (other.name != spec.name || other.server_ids == spec.server_ids) continue;
    const std::string text = printable(fmt::format(
        "{}: one worker has the server list {} and another has {}. Every rank needs the same "
        "servers in the same order.",
        job_label(spec), fmt::join(other.addresses, ","), fmt::join(spec.addresses, ",")));
    if (!shard->started()) shard->fail(MismatchError(text));
    throw MismatchError(text);
  }
}

std::unique_ptr<Shard> Node::make_shard(JobKey key, const msg::Open& request) {
  const JobSpec& spec = *request.spec;
  auto placement = std::make_shared<const Placement>(spec);
  uint64_t free = options_.memory_limit;
  for (const auto& [id, shard] : shards_) free -= shard->reserved_bytes();
  if (const uint64_t needed = ShardStore::bytes_needed(spec, *placement, request.shard);
      needed > free) {
    throw UnavailableError(fmt::format(
        "{} needs {} on server {}, which has {} free. Use more servers, or raise its --memory.",
        job_label(spec), format_bytes(needed), printable(spec.addresses[request.shard]),
        format_bytes(free)));
  }
  Peer coordinator = kLocalCoordinator;
  if (request.shard != 0) {
    coordinator = next_dialled_peer_++;
    effects_.dials.push_back({coordinator, parse_address(spec.addresses[0])});
  }
  return std::make_unique<Shard>(key, spec, std::move(placement), request.shard, coordinator,
                                 effects_);
}

void Node::on_bad_message(Peer from, const Error& error) {
  refuse(from, {}, error);
  settle();
}

void Node::refuse(Peer from, JobKey job, const Error& error) {
  effects_.notes.push_back({true, fmt::format("refused a request: {}", error.what())});
  // Answering a server that we dialled could start an exchange of refusals without end.
  if (from < kLocalCoordinator) effects_.sends.push_back({from, Message({}, to_failure(error))});
  const std::string what = fmt::format("was refused: {}", error.what());
  if (!is_local(from)) return lose(from, what);
  // All jobs share the local peers, and only this one is at fault.
  if (JobRole* role = find_role(coordinators_, job)) role->on_peer_lost(from, what);
  if (JobRole* role = find_role(shards_, job)) role->on_peer_lost(from, what);
}

void Node::on_disconnect(Peer peer) {
  lose(peer, "disconnected. Its process died, or its network did.");
  settle();
}

void Node::lose(Peer peer, const std::string& what) {
  for (JobRole* role : live_roles()) role->on_peer_lost(peer, what);
}

void Node::on_task_done(ChunkTask task) {
  if (Shard* shard = find_role(shards_, task.job)) shard->on_task_done(std::move(task));
  settle();
}

// A heartbeat is also how a dropped connection is found: the shell's send fails.
void Node::on_tick(Time now) {
  if (idle() || now < next_tick_) return;
  next_tick_ = Time::max();
  std::unordered_map<Peer, Time> watched;
  for (JobRole* role : live_roles()) {
    next_tick_ = std::min(next_tick_, now + heartbeat_interval(role->spec()));
    const msg::Heartbeat heartbeat{.waiting_for = role->waiting_for()};
    for (const Peer peer : role->peers()) {
      if (is_local(peer) || role->finished()) continue;
      const Time heard = watched[peer] = last_heard_.try_emplace(peer, now).first->second;
      if (now - heard > timeout_of(role->spec())) {
        role->on_peer_lost(peer, fmt::format("has been silent for {}. It is stopped or cut off.",
                                             format_duration(timeout_of(role->spec()))));
      } else {
        effects_.sends.push_back({peer, Message(role->key(), heartbeat)});
      }
    }
  }
  last_heard_ = std::move(watched);
  settle();
}

std::optional<Time> Node::next_tick() const {
  return idle() ? std::nullopt : std::optional(next_tick_);
}

void Node::settle() {
  auto& sends = effects_.sends;
  for (size_t i = 0; i < sends.size(); ++i) {
    if (!is_local(sends[i].peer)) continue;
    const Peer from = sends[i].peer == kLocalShard ? kLocalCoordinator : kLocalShard;
    Message message = std::move(sends[i].message);  // dispatch() may grow `sends`.
    dispatch(from, message);
  }
  std::erase_if(sends, [](const Effects::Send& send) { return is_local(send.peer); });

  const auto finished = [](const auto& entry) { return entry.second->finished(); };
  std::erase_if(coordinators_, finished);
  std::erase_if(shards_, finished);
}

std::vector<JobRole*> Node::live_roles() const {
  std::vector<JobRole*> roles;
  for (const auto& [id, coordinator] : coordinators_) roles.push_back(coordinator.get());
  for (const auto& [id, shard] : shards_) roles.push_back(shard.get());
  std::erase_if(roles, [](const JobRole* role) { return role->finished(); });
  return roles;
}

}  // namespace shardstep
