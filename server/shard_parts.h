#pragma once

#include <functional>

#include "server/outbox.h"
#include "server/roster.h"
#include "server/share.h"

namespace shardstep {

/// What the pieces of one Shard have in common.
struct ShardParts {
  template <typename Body>
  void tell(uint32_t seat, Body body, Bytes payload = {}) const {
    if (const auto peer = workers.at(seat)) out.send(*peer, std::move(body), std::move(payload));
  }

  void run(ChunkTask task) const {
    task.epoch = out.epoch();
    out.host().effects.tasks.push_back(std::move(task));
  }

  const Outbox& out;
  const JobSpec& spec;
  const Share share;
  const Peer coordinator;
  Roster workers;
  /// Runs a step of the shard's own work, unless it has halted. What that throws ends the run.
  const std::function<void(const std::function<void()>&)> guarded;
};

}  // namespace shardstep
