// The part of Node that answers `shardstep jobs list`, `stop` and `delete`.

#include <algorithm>

#include "common/base/text.h"
#include "server/node/job_admin.h"
#include "server/node/node.h"
#include "server/node/roles.h"
#include "storage/checkpoint/catalog.h"

namespace shardstep {

std::map<std::string, msg::JobInfo> Node::running_jobs() const {
  std::map<std::string, msg::JobInfo> jobs;
  const auto add = [&](const JobStateMachine& role, std::optional<uint32_t> shard, bool in_use) {
    if (role.finished()) return;
    msg::JobInfo& job = jobs[role.spec().name];
    job.name = role.spec().name;
    job.running = true;
    job.shards = static_cast<uint32_t>(role.spec().addresses.size());
    if (shard && std::ranges::count(job.held, *shard) == 0) job.held.push_back(*shard);
    job.replicas = role.spec().replicas;
    job.in_use = job.in_use || in_use;
  };
  for (const auto& [epoch, coordinator] : coordinators_) {
    add(*coordinator, is_replicated(coordinator->spec()) ? std::nullopt : std::optional(0U),
        !coordinator->stuck() && !coordinator->deserted());
    const auto step = coordinator->current_step();
    if (!step || coordinator->finished()) continue;
    msg::JobInfo& job = jobs[coordinator->spec().name];
    job.current_step = static_cast<int64_t>(*step);
    job.workers = static_cast<uint32_t>(coordinator->worker_count());
  }
  for (const auto& [key, shard] : shards_) add(*shard, shard->index(), shard->in_use());
  for (const auto& [key, backup] : backups_) add(*backup, backup->index(), false);
  for (const auto& [epoch, election] : elections_) {
    if (!coordinators_.contains(epoch)) add(*election, std::nullopt, true);
  }
  return jobs;
}

void Node::on_stop(Peer from, const msg::StopJob& request) {
  msg::Stopping answer;
  for (const auto& [epoch, coordinator] : coordinators_) {
    const bool is_meant = request.epoch == 0 || Epoch{request.epoch} == epoch;
    if (is_meant && coordinator->spec().name == request.name && !coordinator->finished())
      answer = coordinator->stop_on_request();
  }
  server_.effects.sends.push_back({from, Message({}, std::move(answer))});
}

void Node::on_delete(Peer from, const std::string& name) {
  if (holds_.is_held(name))
    throw UnavailableError("job " + quote(name) + " is being moved. Wait until that is over.");
  if (running_jobs()[name].in_use) throw still_running(name);
  for (const auto& [epoch, coordinator] : coordinators_) {
    if (coordinator->spec().name != name) continue;
    coordinator->abandon(DataError(job_label(coordinator->spec()) + " was deleted."));
  }
  for (const auto& [key, shard] : shards_) {
    if (shard->spec().name != name || shard->finished()) continue;
    shard->abandon(DataError(job_label(shard->spec()) + " was deleted."));
  }
  const DataError deleted("job " + quote(name) + " was deleted.");
  if (Election* election = role_of_job(elections_, name)) election->abandon(deleted);
  if (Membership* membership = role_of_job(memberships_, name)) membership->resign(deleted);
  while (Backup* backup = role_of_job(backups_, name)) backup->discard();
  parked_.drop(name);
  delete_job(server_, from, name);
}

}  // namespace shardstep
