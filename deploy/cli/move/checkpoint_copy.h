#pragma once

#include <vector>

#include "deploy/cli/move/parties.h"

namespace shardstep {

/// Writes the `keep` newest checkpoints of a job that is held to the new list, as `record` will
/// have them, and marks none. Returns their names there, newest first. Throws if steps would be
/// lost.
std::vector<wire::CheckpointRefT> copy_checkpoints(const Parties& parties, const Access& access,
                                                   const JobRecord& record, size_t keep);

}  // namespace shardstep
