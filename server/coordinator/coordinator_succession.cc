// The part of Coordinator that ends a run for another to follow: after the loss or the return of a
// server, or for a move.

#include <algorithm>

#include <fmt/format.h>

#include "server/coordinator/coordinator.h"

namespace shardstep {

bool Coordinator::gives_way_to(const msg::Attach& request) {
  if (is_open(spec())) return false;
  if (is_replicated(spec()) && arrivals_.knows(request)) {
    abandon(PeerLostError(out().labelled(
        fmt::format("{}, rank {} came back on a new connection.", when(), request.rank))));
    return true;
  }
  if (lineage_of(request) == lineage_of(first_)) return false;
  if (request.continuation) throw cannot_continue(spec(), request.continuation->steps);
  if (phase_ != Phase::kGathering) return false;
  const PeerLostError why(out().labelled(
      fmt::format("rank {} has been started again, so the others cannot go on. Run them again too.",
                  request.rank)));
  dismiss_workers(why);
  abandon(why);
  return true;
}

bool Coordinator::on_lost_server(const Message& message) {
  const auto* abort = message.as<msg::Abort>();
  if (abort == nullptr || !abort->rejoin || !is_replicated(spec()) || open_rounds_) return false;
  on_server_lost(error_from_peer(static_cast<int>(ExitCode::kRunAgain), abort->text));
  return true;
}

void Coordinator::on_server_lost(const Error& why) {
  if (phase_ != Phase::kEnding) abandon(why);
}

void Coordinator::regroup(const std::string& why) {
  end_for_new_map(why);
  advance();
}

void Coordinator::end_for_new_map(const std::string& why) {
  if (phase_ != Phase::kRunning || !scheduler_->has_tried() || worker_count() == 0) return;
  const PeerLostError cause(out().labelled(fmt::format("{}, {}", when(), why)));
  replicates_rounds(spec()) ? abandon(cause) : context_.interrupt(cause);
}

void Coordinator::on_caught_up() {
  was_caught_up_ = true;
  if (context_.plan.is_interim) return end_for_new_map("the shards go back to their own servers.");
  if (is_replicated(spec()) && context_.plan.shortfall.empty())
    out().note(fmt::format("{}, every shard has its {} copies", when(), spec().replicas));
}

std::optional<ReplicaStatus> Coordinator::replica_status() const {
  if (!is_replicated(spec())) return std::nullopt;
  ReplicaStatus status{.term = map().term, .shortfall = context_.plan.shortfall};
  std::vector<uint32_t> planned(context_.shard_count());
  std::vector<uint32_t> whole(planned.size());
  std::vector<bool> is_member(planned.size());
  for (const ShardCopy& copy : map().copies) {
    is_member[copy.server] = true;
    ++planned[copy.shard];
    if (copy.is_primary || copy.is_parked || is_caught_up()) ++whole[copy.shard];
  }
  for (uint32_t i = 0; i < planned.size(); ++i) {
    const uint32_t there = std::min(whole[i], spec().replicas);
    status.missing += spec().replicas - there;
    status.rebuilding += std::min(planned[i], spec().replicas) - there;
    if (!is_member[i]) status.absent.push_back(spec().addresses[i]);
  }
  return status;
}

// ---- Moves ----

std::optional<std::string> Coordinator::pause_for_move() {
  if (is_process_group(spec())) return "it is a process group, which has nothing on its servers";
  if (!hosts_of(spec()).empty())
    return "its remote modules cannot follow it. Stop it first, with `shardstep jobs stop`";
  if (!arrivals_.can_follow())
    return "some of its workers are of a release that cannot follow it. Stop it first, with "
           "`shardstep jobs stop`";
  if (stuck()) move_error_ = scheduler_->error();
  if (!move_error_.empty()) return std::exchange(move_error_, {});
  if (phase_ != Phase::kRunning || context_.failure) return std::nullopt;
  if (!is_open(spec())) {
    fixed_rounds_->pause();
  } else if (open_rounds_) {
    is_moving_ = true;
    context_.interrupt(PeerLostError(out().labelled(when() + ", it is being moved.")));
  }
  advance();
  return std::nullopt;
}

// A fixed job is saved before its workers are let go, so that it can go on if that fails.
void Coordinator::advance_pause() {
  if (!fixed_rounds_->is_paused() || context_.failure) return;
  if (!std::exchange(is_saving_for_move_, true)) scheduler_->request();
  if (!scheduler_->settled()) return;
  is_saving_for_move_ = false;
  is_moving_ = scheduler_->is_saved();
  if (is_moving_)
    return context_.interrupt(PeerLostError(out().labelled(when() + ", it is being moved.")));
  move_error_ = scheduler_->error();
  fixed_rounds_->resume();
  fixed_rounds_->advance();
}

}  // namespace shardstep
