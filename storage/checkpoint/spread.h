#pragma once

#include <functional>
#include <span>

#include "storage/checkpoint/catalog.h"
#include "storage/checkpoint/part.h"

namespace shardstep {

/// Gives all runs and rows of a checkpoint, in the order that PartWriter takes, and the same ones
/// each time that it is called.
using CheckpointSource = std::function<void(const std::function<void(const Run&)>& on_run,
                                            const std::function<void(const RowSpan&)>& on_rows)>;

/// Writes a checkpoint as one durable part of about equal size in each folder, and marks nothing.
/// Sets the header's shard, shard count and checkpoint id. Throws DataError.
StoredCheckpoint spread(PartHeader header, const CheckpointSource& contents,
                        std::span<const JobFolder> folders);

}  // namespace shardstep
