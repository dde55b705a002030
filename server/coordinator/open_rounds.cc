#include "server/coordinator/open_rounds.h"

#include <fmt/format.h>

#include "server/protocol/decision.h"

namespace shardstep {

OpenRounds::OpenRounds(Crew& crew, Keeper& keeper, const msg::Attach& first, Origin origin)
    : crew_(crew),
      keeper_(keeper),
      first_groups_(first.groups),
      origin_(origin),
      members_{{0, {first.identity, first.rank}}} {}

void OpenRounds::admit(Peer peer, const msg::Attach& request) {
  for (const auto& [seat, member] : members_) {
    if (member.identity != request.identity) continue;
    on_worker_lost(uint32_t{seat}, "came back on a new connection.");
    break;
  }
  if (members_.size() >= limits::kWorkers) {
    throw UnavailableError(
        crew_.out.labelled(fmt::format("it has {} workers, and takes no more.", members_.size())));
  }
  const uint32_t seat = next_seat_++;
  crew_.workers.seat(seat, peer);
  members_[seat] = {request.identity, request.rank};
  crew_.chronicle.on_worker(seat, request.rank, crew_.out.now());
  crew_.out.note(fmt::format("at step {}, {} joined", keeper_.steps(), name(seat)));

  msg::Started started;
  started.origin = origin_;
  started.joined = true;
  started.progress = std::make_unique<Progress>(keeper_.progress());
  on_arrival(seat, started);
  crew_.out.send(peer, msg::Admitted{.seat = seat});
  crew_.out.send(peer, std::move(started));
}

void OpenRounds::on_worker_message(uint32_t worker, Message& message) {
  if (const auto* abort = message.as<msg::Abort>()) {
    on_worker_lost(worker,
                   fmt::format("gave up: {}", error_from_peer(abort->code, abort->text).what()));
  } else if (message.as<msg::Leave>() != nullptr) {
    crew_.tell(crew_.workers, worker, msg::Closed{});
    remove(worker, false);
  } else if (const auto* request = message.as<msg::Checkpoint>()) {
    check_report(crew_.spec, request->report.get());
    on_checkpoint(*request->report);
    keeper_.request_for(worker);
  } else {
    on_turn_message(worker, message);
  }
}

void OpenRounds::on_worker_lost(uint32_t worker, const std::string& what) {
  const PeerLostError error(
      crew_.out.labelled(fmt::format("at step {}, {} {}", keeper_.steps(), name(worker), what)));
  crew_.out.log(error);
  crew_.tell(crew_.workers, worker, to_failure(error));
  open_until_ = crew_.out.now() + timeout_of(crew_.spec);
  remove(worker, true);
  if (!members_.empty()) return;
  crew_.out.note("no worker is left, and the job waits for one");
  keeper_.request();
}

void OpenRounds::turn_away(uint32_t worker, const Error& why) {
  crew_.out.log(why);
  crew_.tell(crew_.workers, worker, to_failure(why));
  remove(worker, false);
}

void OpenRounds::remove(uint32_t worker, bool is_lost) {
  on_departure(worker, is_lost);
  crew_.workers.vacate(worker);
  members_.erase(worker);
  crew_.chronicle.on_worker_gone(worker, is_lost);
}

void OpenRounds::advance() {
  keeper_.save_if_due();
  if (keeper_.has_tried()) give_turns();
  keeper_.save_if_due();
  closed_ = members_.empty() && crew_.out.now() >= open_until_;
}

std::string OpenRounds::name(uint32_t worker) const {
  return fmt::format("worker {} (rank {})", worker, members_.at(worker).rank);
}

Progress OpenRounds::progress_from(const msg::Report& report) const {
  Progress progress{.groups = report.groups,
                    .first_groups = first_groups_,
                    .group_of = report.group_of,
                    .scheduled = report.scheduled,
                    .states = report.states};
  for (NamedState& state : progress.states) state.rank = 0;
  return progress;
}

}  // namespace shardstep
