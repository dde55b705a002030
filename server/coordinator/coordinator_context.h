#pragma once

#include <optional>
#include <string>

#include "common/base/text.h"
#include "common/job/placement.h"
#include "server/coordinator/stats/run_stats.h"
#include "server/coordinator/stats/step_time_meter.h"
#include "server/protocol/assignment.h"
#include "server/protocol/peer_table.h"
#include "server/protocol/run_context.h"

namespace shardstep {

/// A job's workers and shards, as the parts of its coordinator see them.
struct CoordinatorContext {
  CoordinatorContext(const RunContext& run, Assignment its_plan)
      : out(run),
        spec(run.spec()),
        plan(std::move(its_plan)),
        placement(spec),
        workers(PeerTable::for_workers(spec)),
        shards(shard_count()),
        stats(run.now()),
        window(spec.world_size) {}

  uint32_t shard_count() const { return static_cast<uint32_t>(spec.addresses.size()); }
  /// How many workers the start needs. One alone creates or restores an open job.
  uint32_t founders() const { return is_open(spec) ? 1 : spec.world_size; }
  std::string server(uint32_t shard) const { return "server " + out.address_of(shard); }

  template <typename Body>
  void tell(const PeerTable& table, uint32_t seat, Body body, Bytes payload = {}) const {
    if (const auto peer = table.at(seat)) out.send(*peer, std::move(body), std::move(payload));
  }
  template <typename Body>
  void tell_all(const PeerTable& table, const Body& body) const {
    for (const auto& [seat, peer] : table.by_seat()) out.send(peer, body);
  }

  /// Tells a worker that has been seated.
  void admit(uint32_t seat) const {
    msg::Admitted answer;
    answer.seat = seat;
    if (is_replicated(spec)) answer.map = boxed(plan.map);
    tell(workers, seat, std::move(answer));
  }
  /// Warns in the server's log and in one worker's, since few people watch both.
  void alert(const std::string& text) const {
    out.warn(text);
    if (workers.seated() == 0) return;
    out.send(workers.by_seat().begin()->second, msg::Notice{.text = out.labelled(text)});
  }

  /// Ends the run once the present event has been handled. The first cause counts.
  void fail(const Error& error) {
    if (!failure) failure = error;
  }
  /// The same, where the workers are to go on in another run.
  void interrupt(const Error& error) {
    if (!failure) is_interrupted = true;
    fail(error);
  }
  template <typename Kind>
  void fail_with(const std::string& text) {
    fail(Kind(out.labelled(text)));
  }

  const RunContext& out;
  const JobSpec& spec;
  const Assignment plan;
  const Placement placement;
  PeerTable workers;
  PeerTable shards;
  RunStats stats;
  StepTimeMeter step_time;
  /// The least of the shards' Register::window.
  uint32_t window;
  /// As in Progress, for this run.
  std::vector<uint32_t> host_sizes;
  /// As in Describe.
  std::vector<uint32_t> snapshots;
  std::optional<Error> failure;
  bool is_interrupted = false;
};

}  // namespace shardstep
