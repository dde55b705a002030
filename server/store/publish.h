#pragma once

#include <optional>

#include "server/store/shard_context.h"

namespace shardstep {

/// Sends the result of a finished task to those workers of a fixed job that need it, or to the
/// `only` one if it does. With `has_base` they have `task.values.base`.
void publish(const ShardContext& context, const ChunkTask& task, bool has_base,
             std::optional<uint32_t> only = std::nullopt);

}  // namespace shardstep
