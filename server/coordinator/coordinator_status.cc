// The part of Coordinator that says what its job is doing, and what it waits for.

#include <algorithm>

#include <fmt/format.h>

#include "common/base/text.h"
#include "server/coordinator/coordinator.h"

namespace shardstep {

msg::Heartbeat Coordinator::heartbeat() const {
  msg::Heartbeat heartbeat;
  heartbeat.restoring = phase_ == Phase::kRestoring;
  heartbeat.waiting_for = phase_ == Phase::kGathering ? waiting_for_start()
                          : heartbeat.restoring       ? restorer_.waiting_for()
                          : phase_ == Phase::kRunning ? rounds().waiting_for()
                                                      : scheduler_->waiting_for();
  return heartbeat;
}

void Coordinator::on_heartbeat(Peer from, const msg::Heartbeat& heartbeat) {
  const auto seat = context_.workers.seat_of(from);
  if (seat && heartbeat.activity) {
    context_.stats.on_activity(*seat, *heartbeat.activity, out().now());
    if (phase_ == Phase::kRunning && steps() > 0) {
      context_.step_time.on_activity(*seat, context_.stats.rank_of(*seat),
                                     context_.stats.label_of(*seat), *heartbeat.activity,
                                     out().now());
    }
  }
  if (const auto shard = context_.shards.seat_of(from))
    context_.step_time.on_shard_busy(*shard, heartbeat.busy_us, out().now());
  if (!seat || !heartbeat.collectives || phase_ != Phase::kRunning || !reduces(spec())) return;
  fixed_rounds_->on_collectives(*seat, *heartbeat.collectives);
  if (context_.failure) advance();
}

CoordinatorStatus Coordinator::status(bool with_timeline, Time now) const {
  CoordinatorStatus status = context_.stats.status(context_.workers, with_timeline, now);
  status.waiting_for = heartbeat().waiting_for;
  status.replicas = replica_status();
  const auto describe_as = [&](const char* state, const char* otherwise) {
    status.state = state;
    if (status.waiting_for.empty()) status.waiting_for = otherwise;
  };
  if (phase_ == Phase::kGathering) {
    describe_as("starting", "the workers are arriving");
  } else if (phase_ == Phase::kRestoring) {
    describe_as("restoring", "the servers are reading their folders");
  } else if (phase_ == Phase::kRunning) {
    describe_as("running", deserted() ? "no worker is left" : "every worker is computing");
    status.staleness = rounds().staleness();
    status.step_time = step_time(now);
  } else {
    describe_as("saving", "the servers are ending the run");
  }
  if (scheduler_) {
    status.step = steps();
    status.checkpoint_error = scheduler_->error();
  }
  // Until the timeout, a worker that is stopped or cut off passes for one that is slow.
  for (const WorkerStatus& worker : status.workers) {
    if (worker.silent_seconds < 6 * seconds(heartbeat_interval(spec()))) continue;
    status.waiting_for =
        fmt::format("{} has been silent for {:.0f} s, and may be stopped or cut off",
                    worker_label(worker.rank, worker.name), worker.silent_seconds);
    break;
  }
  return status;
}

std::optional<StepTime> Coordinator::step_time(Time now) const {
  if (phase_ != Phase::kRunning || spec().mode == Mode::Local) return std::nullopt;
  const size_t workers = context_.workers.seated();
  // Each worker of an asynchronous job takes only some of its steps.
  const double sharers =
      spec().mode == Mode::Async ? std::max(static_cast<double>(workers), 1.0) : 1;
  return context_.step_time.measure(
      spec(), context_.host_sizes.empty() ? workers : context_.host_sizes.size(),
      context_.stats.steps_per_second(now) / sharers, now);
}

std::string Coordinator::waiting_for_start() const {
  if (context_.workers.seated() < context_.founders()) {
    const auto missing = context_.workers.empty_seats();
    return fmt::format("{} of {} {} not reached {}", list_ranks(missing), spec().world_size,
                       missing.size() == 1 ? "has" : "have", out().coordinator_address());
  }
  for (uint32_t shard = 0; shard < context_.shard_count(); ++shard) {
    if (ready_shards_.contains(shard)) continue;
    if (context_.shards.at(shard)) return context_.server(shard) + " has not heard from every rank";
    return fmt::format("{} has not reached the coordinator at {}", context_.server(shard),
                       out().coordinator_address());
  }
  return {};
}

}  // namespace shardstep
