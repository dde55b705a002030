#include "server/coordinator/open_job_rounds.h"

#include <fmt/format.h>

#include "server/protocol/message_checks.h"

namespace shardstep {

OpenJobRounds::OpenJobRounds(CoordinatorContext& context, CheckpointScheduler& scheduler,
                             const msg::Attach& first, Origin origin)
    : context_(context),
      scheduler_(scheduler),
      first_groups_(first.groups),
      origin_(origin),
      members_{{0, {first.identity, worker_label(first.rank, first.name)}}} {}

void OpenJobRounds::admit(Peer peer, const msg::Attach& request) {
  for (const auto& [seat, member] : members_) {
    if (member.identity != request.identity) continue;
    on_worker_lost(uint32_t{seat}, "came back on a new connection.");
    break;
  }
  if (members_.size() >= limits::kWorkers) {
    throw UnavailableError(context_.out.labelled(
        fmt::format("it has {} workers, and takes no more.", members_.size())));
  }
  const uint32_t seat = next_seat_++;
  context_.workers.seat(seat, peer);
  members_[seat] = {request.identity, worker_label(request.rank, request.name)};
  context_.stats.on_worker(seat, request, context_.out.now());
  context_.out.note(fmt::format("at step {}, {} arrived", scheduler_.steps(), name(seat)));

  msg::Started started;
  started.origin = origin_;
  started.joined = true;
  started.progress = std::make_unique<Progress>(scheduler_.progress());
  on_arrival(seat, started);
  context_.admit(seat);
  context_.out.send(peer, std::move(started));
}

void OpenJobRounds::on_worker_message(uint32_t worker, Message& message) {
  const auto* abort = message.as<msg::Abort>();
  if (abort != nullptr && abort->code == static_cast<int>(ExitCode::kStopped)) {
    const std::string text =
        fmt::format("at step {}, {} left on SIGTERM", scheduler_.steps(), name(worker));
    context_.out.note(text);
    go_on_without(worker, StoppedError(text), false);
  } else if (abort != nullptr) {
    on_worker_lost(worker,
                   fmt::format("gave up: {}", error_from_peer(abort->code, abort->text).what()));
  } else if (message.as<msg::Leave>() != nullptr) {
    context_.tell(context_.workers, worker, msg::Closed{});
    remove(worker, false);
  } else if (const auto* request = message.as<msg::Checkpoint>()) {
    check_report(context_.spec, request->report.get());
    on_checkpoint(*request->report);
    scheduler_.request_for(worker);
  } else {
    on_turn_message(worker, message);
  }
}

void OpenJobRounds::on_worker_lost(uint32_t worker, const std::string& what) {
  const PeerLostError error(context_.out.labelled(
      fmt::format("at step {}, {} {}", scheduler_.steps(), name(worker), what)));
  context_.out.log(error);
  go_on_without(worker, error, true);
}

void OpenJobRounds::go_on_without(uint32_t worker, const Error& why, bool is_lost) {
  context_.tell(context_.workers, worker, to_failure(why));
  open_until_ = context_.out.now() + timeout_of(context_.spec);
  remove(worker, is_lost);
  if (!members_.empty()) return;
  context_.out.note("no worker is left, and the job waits for one");
  scheduler_.request();
}

void OpenJobRounds::turn_away(uint32_t worker, const Error& why) {
  context_.out.log(why);
  context_.tell(context_.workers, worker, to_failure(why));
  remove(worker, false);
}

void OpenJobRounds::remove(uint32_t worker, bool is_lost) {
  on_departure(worker, is_lost);
  context_.workers.vacate(worker);
  members_.erase(worker);
  context_.stats.on_worker_gone(worker, is_lost);
  context_.step_time.on_worker_gone(worker);
}

void OpenJobRounds::advance() {
  scheduler_.save_if_due();
  if (scheduler_.has_tried()) give_turns();
  scheduler_.save_if_due();
  closed_ = members_.empty() && context_.out.now() >= open_until_;
}

std::string OpenJobRounds::name(uint32_t worker) const { return members_.at(worker).label; }

Progress OpenJobRounds::progress_from(const msg::Report& report) const {
  Progress progress{.groups = report.groups,
                    .first_groups = first_groups_,
                    .group_of = report.group_of,
                    .scheduled = report.scheduled,
                    .states = report.states};
  for (NamedState& state : progress.states) state.rank = 0;
  return progress;
}

}  // namespace shardstep
