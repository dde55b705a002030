#pragma once

#include <optional>
#include <string>

#include "common/net/access.h"

namespace shardstep {

struct MoveRequest {
  std::string job;
  /// Lists of servers. An empty `from` stands for SHARDSTEP_SERVERS.
  std::string from;
  std::string to;
  /// Nothing keeps the job's own.
  std::optional<uint32_t> replicas;
  /// How many of the newest checkpoints go along. The others are removed.
  size_t keep = SIZE_MAX;
};

/// `shardstep jobs move`. Whenever it throws or is killed, the job is whole on one of the lists,
/// and workers that ask either are sent to that one.
void move_job(const MoveRequest& request, const Access& access);

}  // namespace shardstep
