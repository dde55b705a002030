// The part of Node that takes part in elections, and lets jobs be moved.

#include <fmt/format.h>

#include "server/node/job_admin.h"
#include "server/node/node.h"
#include "server/node/roles.h"
#include "server/protocol/checkpoint_ref.h"

namespace shardstep {

void Node::on_replica_message(Peer from, const Message& message) {
  const Epoch epoch = message.epoch();
  if (const auto* poll = message.as<msg::Poll>()) {
    expect(poll->spec != nullptr, "a request describes no job");
    validate(*poll->spec);
    const std::string& job = poll->spec->name;
    msg::Polled answer = standing_in(job, poll->spec.get());
    if (holds_.is_held(job)) answer.standing = wire::Standing::Held;
    send_with_folder(from, epoch, job, std::move(answer));
  } else if (const auto* claim = message.as<msg::Claim>()) {
    on_claim(from, epoch, *claim);
    next_tick_ = {};
  } else if (const auto* request = message.as<msg::Follow>()) {
    if (Backup* backup = find_role(backups_, CopyKey(epoch, request->shard)))
      backup->follow(from, *request);
  } else if (const auto* hold = message.as<msg::Hold>()) {
    on_hold(from, *hold);
  } else if (const auto* piece = message.as<msg::WritePart>(); piece && epoch == Epoch::kNone) {
    holds_.write(from, *piece, message.payload());
  } else if (const auto* amendment = message.as<msg::Amend>()) {
    holds_.amend(from, *amendment);
    if (amendment->prunes) parked_.drop(amendment->job);
  }
}

// ---- Workers ----

bool Node::turns_away(Peer from, const msg::Attach& request) {
  const JobSpec& spec = *request.spec;
  const auto answer = [&](auto body) {
    server_.effects.sends.push_back({from, Message({}, std::move(body))});
    return true;
  };
  // A run that is gathering needs its workers before it can be paused.
  const Coordinator* coordinator = role_of_job(coordinators_, spec.name);
  if (holds_.is_held(spec.name) && (coordinator == nullptr || coordinator->current_step()))
    return answer(msg::Busy{.why = "it is being moved"});
  const auto record = server_.records.find(spec.name);
  if (record == server_.records.end()) return false;
  if (auto moved = redirection(record->second, spec, request.server, request.generation)) {
    if (request.revision >= kRevisionOfReplicas) return answer(std::move(*moved));
    throw MismatchError(
        fmt::format("{} has moved to {}, and this worker is of a release that cannot follow it.",
                    job_label(spec), printable(fmt::to_string(fmt::join(moved->servers, ",")))));
  }
  check_replicas(spec, request.generation);
  return false;
}

void Node::check_replicas(const JobSpec& spec, uint64_t generation) const {
  const auto found = server_.records.find(spec.name);
  if (is_replicated(spec) || found == server_.records.end()) return;
  const JobRecord& record = found->second;
  if (record.replicas == 1 || record.generation < generation) return;
  throw MismatchError(
      fmt::format("{} is stored with replicas={}, and this worker has 1. Give it that, or give up "
                  "the copies with "
                  "`shardstep jobs move --replicas 1`.",
                  job_label(spec), record.replicas));
}

void Node::elect(Peer from, const msg::Attach& request) {
  const JobSpec& spec = *request.spec;
  Election* election = role_of_job(elections_, spec.name);
  if (election == nullptr) {
    for (const std::string& address : spec.addresses) parse_address(address);
    check_job_limit(spec, request.server);
    const Epoch epoch{next_epoch_++};
    election = (elections_[epoch] = std::make_unique<Election>(server_, epoch, request)).get();
    next_tick_ = std::min(next_tick_, server_.now + heartbeat_interval(spec));
  }
  std::optional<Assignment> plan = election->attach(from, request);
  if (!plan) return;
  // Every server has the job as the election described it.
  msg::Attach first = request;
  *first.spec = election->spec();
  first.spec->resume = spec.resume;
  auto& coordinator = coordinators_[election->epoch()] =
      std::make_unique<Coordinator>(server_, election->epoch(), first, std::move(*plan));
  election->lead(*coordinator);
  coordinator->attach(from, request);
}

// ---- Elections ----

msg::Polled Node::standing_in(const std::string& job, const JobSpec* spec) const {
  msg::Polled answer;
  answer.server_id = options_.server_id;
  if (const Election* election = role_of_job(elections_, job))
    answer.coordinator = static_cast<int32_t>(election->place());
  const Membership* membership = role_of_job(memberships_, job);
  if (membership != nullptr)
    answer.coordinator = static_cast<int32_t>(membership->map().coordinator);
  const Coordinator* coordinator = role_of_job(coordinators_, job);
  const auto unfit = unfit_.find(job);
  // A server may coordinate a run that it is no member of, and be polled in order to become one.
  if (membership != nullptr || role_of_job(shards_, job) != nullptr ||
      role_of_job(backups_, job) != nullptr ||
      (coordinator != nullptr && (spec == nullptr || !is_replicated(coordinator->spec())))) {
    answer.standing = wire::Standing::Running;
    answer.why = "is still in another run of it";
  } else if (shutting_down_ || (unfit != unfit_.end() && unfit->second.second > server_.now)) {
    answer.standing = wire::Standing::Unfit;
    answer.why = shutting_down_ ? "is shutting down" : unfit->second.first;
  }

  if (const auto record = server_.records.find(job); record != server_.records.end())
    answer.record = boxed(record->second);
  if (const auto damaged = server_.damaged_parts.find(job);
      damaged != server_.damaged_parts.end()) {
    for (const auto& [name, shard] : damaged->second) {
      msg::StoredPart& part = answer.damaged.emplace_back();
      part.name = new_ref(name);
      part.shard = shard;
    }
  }
  answer.parked = parked_.describe(job, spec);
  answer.closed = parked_.last_closed(job);
  answer.free_memory = free_bytes(job);
  return answer;
}

void Node::send_with_folder(Peer to, Epoch epoch, const std::string& job, msg::Polled answer) {
  if (answer.standing != wire::Standing::Free)
    return server_.effects.sends.push_back({to, Message(epoch, std::move(answer))});
  answer_with(server_, to, epoch == Epoch::kNone ? checkpoint_lane(job) : election_lane(job),
              [epoch, folder = server_.folder_of(job), answer = std::move(answer)]() mutable {
                try {
                  answer.folder = boxed(survey_of(folder));
                } catch (const DataError& error) {
                  answer.standing = wire::Standing::Unfit;
                  answer.why = fmt::format("has trouble with its disk ({})", error.what());
                }
                return Message(epoch, std::move(answer));
              });
}

void Node::on_claim(Peer from, Epoch epoch, const msg::Claim& claim) {
  expect(claim.spec && claim.record && !memberships_.contains(epoch), "a claim is malformed");
  const JobSpec& spec = *claim.spec;
  validate(spec);
  check_map(spec, claim.map.get());
  for (const std::string& address : spec.addresses) parse_address(address);
  expect(is_replicated(spec) && claim.record->job == spec.name && claim.record->place >= 0 &&
             std::cmp_less(claim.record->place, spec.addresses.size()),
         "a claim does not fit its job");

  const msg::Polled now = standing_in(spec.name, &spec);
  auto& membership =
      *(memberships_[epoch] = std::make_unique<Membership>(server_, epoch, claim, from));
  const std::string server = "server " + printable(spec.addresses[membership.place()]);
  if (now.standing != wire::Standing::Free || holds_.is_held(spec.name) ||
      (now.record ? now.record->term : 0) != claim.polled_term ||
      (now.record && now.record->generation > claim.record->generation)) {
    return membership.resign(
        PeerLostError(fmt::format("{}: {} has been claimed by another.", job_label(spec), server)));
  }
  unfit_.erase(spec.name);
  server_.records[spec.name] = *claim.record;
  membership.store(*claim.record, [this, &membership](const IoTask::Outcome& failure) {
    if (!failure) return add_copies(membership);
    stand_aside(membership, fmt::format("has trouble with its disk ({})", failure->what()),
                timeout_of(membership.spec()) / 2);
  });
}

void Node::add_copies(Membership& membership) try {
  const JobSpec& spec = membership.spec();
  const Epoch epoch = membership.epoch();
  check_job_limit(spec, membership.place());
  for (const bool primaries : {true, false}) {
    for (const ShardCopy& copy : membership.map().copies) {
      if (copy.server != membership.place() || copy.is_primary != primaries) continue;
      if (copy.is_primary) {
        add_shard(epoch, spec, membership.map(), copy.shard);
        continue;
      }
      auto placement = std::make_shared<const Placement>(spec);
      const ShardBudget budget(spec, *placement, copy.shard, free_bytes(), options_.table_memory,
                               true);
      if (!parked_.all().contains(spec.name)) check_memory(spec, copy.server, budget.total);
      backups_[{epoch, copy.shard}] =
          std::make_unique<Backup>(server_, epoch, spec, membership.map(), std::move(placement),
                                   copy.shard, membership.election(), budget, parked_);
    }
  }
  ++runs_;
  membership.confirm();
} catch (const Error& error) {
  // A job that has something to go on from may be able to without this server.
  if (server_.records[membership.spec().name].newest == 0) return membership.resign(error);
  stand_aside(membership, fmt::format("has no room for it ({})", error.what()),
              2 * timeout_of(membership.spec()));
} catch (const std::bad_alloc&) {
  membership.resign(UnavailableError("a server ran out of memory."));
}

void Node::stand_aside(Membership& membership, const std::string& why, Duration duration) {
  const JobSpec& spec = membership.spec();
  unfit_[spec.name] = {why, server_.now + duration};
  const PeerLostError error(fmt::format("{}: server {} {}.", job_label(spec),
                                        printable(spec.addresses[membership.place()]), why));
  server_.effects.notes.push_back({true, error.what()});
  membership.resign(error);
}

void Node::settle_replicas() {
  for (const auto& [epoch, election] : elections_) election->advance();
  for (const auto& [epoch, membership] : memberships_) {
    if (!membership->finished()) continue;
    for (const auto& [key, shard] : shards_) {
      if (key.first == epoch && !shard->finished()) shard->leave();
    }
    for (const auto& [key, backup] : backups_) {
      if (key.first != epoch || backup->finished()) continue;
      membership->has_ended() ? backup->discard() : backup->suspend();
    }
    if (membership->has_ended()) parked_.drop(membership->spec().name);
  }
}

// ---- Moves ----

void Node::on_hold(Peer from, const msg::Hold& request) {
  if (request.action != wire::HoldAction::Take) {
    request.action == wire::HoldAction::Renew ? void(holds_.renew(request.job, request.id))
                                              : holds_.release(request.job, request.id);
    return server_.effects.sends.push_back({from, Message({}, msg::Polled())});
  }
  MoveHolds::Hold& hold = holds_.take(request.job, request.id);
  msg::Polled answer = standing_in(request.job, nullptr);
  if (Coordinator* coordinator = role_of_job(coordinators_, request.job)) {
    hold.workers = std::max(hold.workers, static_cast<uint32_t>(coordinator->worker_count()));
    if (const JobSpec& spec = coordinator->spec(); is_open(spec)) {
      hold.chunk_bytes = spec.chunk_bytes;
      hold.cut_for = static_cast<uint32_t>(cut_count(spec));
    }
    answer.why = "waits for the workers' next steps, and then saves it";
    if (const auto objection = coordinator->pause_for_move()) {
      answer.standing = wire::Standing::Unfit;
      answer.why = "cannot let go of it: " + *objection;
    }
  }
  answer.chunk_bytes = hold.chunk_bytes;
  answer.cut_for = hold.cut_for;
  answer.workers = hold.workers;
  send_with_folder(from, Epoch::kNone, request.job, std::move(answer));
}

}  // namespace shardstep
