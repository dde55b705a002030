#pragma once

#include <functional>
#include <map>
#include <type_traits>

#include "server/protocol/peer_table.h"
#include "server/protocol/run_context.h"
#include "server/store/backup_links.h"
#include "server/store/busy_timer.h"
#include "server/store/shard_layout.h"

namespace shardstep {

/// What the pieces of one Shard have in common.
struct ShardContext {
  template <typename Body>
  void tell(uint32_t seat, Body body, Bytes payload = {}) const {
    const auto peer = workers.at(seat);
    if (!peer || !is_for(seat, body)) return;
    if constexpr (std::is_same_v<Body, msg::Done>) {
      if (uint32_t& count = unanswered[seat]; count > 0) --count;
    }
    sent_bytes += payload.size();
    out.send(*peer, std::move(body), std::move(payload));
  }

  /// A host gets only its own chunks, and nobody else gets those.
  template <typename Body>
  bool is_for(uint32_t seat, const Body& body) const {
    const bool is_host = is_host_seat(spec, seat);
    if constexpr (std::is_same_v<Body, msg::Data>) {
      const std::optional<uint32_t>& owner = layout.placement->chunks()[body.chunk].host_seat;
      return is_host ? owner == seat : !owner;
    }
    return !is_host || !std::is_same_v<Body, msg::Rows>;
  }

  void run(ChunkTask task) const {
    task.epoch = out.epoch();
    task.shard = layout.shard;
    task.codec = spec.codec;
    task.narrows = (task.steps() || task.kind == ChunkTask::Kind::kAdopt) &&
                   layout.narrows(task.layout()) &&
                   task.plan->decision.operation != Operation::SetState;
    busy.begin(out.now());
    out.server().effects.tasks.push_back(std::move(task));
  }

  const RunContext& out;
  const JobSpec& spec;
  const ShardLayout layout;
  const Peer coordinator;
  PeerTable workers;
  /// Runs a step of the shard's own work, unless it has halted. What that throws ends the run.
  const std::function<void(const std::function<void()>&)> guarded;
  /// By seat: reads that Done has yet to end.
  mutable std::map<uint32_t, uint32_t> unanswered;
  mutable uint64_t sent_bytes = 0;
  mutable BusyTimer busy;
  mutable BackupLinks backups{out};
};

}  // namespace shardstep
