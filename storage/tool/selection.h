#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "storage/checkpoint/checkpoint.h"
#include "storage/tool/commands.h"

// From what the user typed to jobs and checkpoints. Every call throws DataError or UsageError.

namespace shardstep::ckpt {

/// Has `selection` read from running servers. It goes on without a minority that cannot be reached,
/// and warns of them, if the rest have the whole checkpoint.
void select_servers(Selection& selection, const std::vector<Address>& servers,
                    const Access& access);

/// How often to look again at folders in which a server keeps saving and pruning.
constexpr int kAttempts = 100;

struct NamedJob {
  std::string name;
  StoredJob stored;
};

/// The job that is named, or else all that have a part or a mark, in order of name.
std::vector<NamedJob> select_jobs(const Selection& selection);

/// The job that is named, or else the only one.
NamedJob select_job(const Selection& selection);

/// The newest retained checkpoint, of `step` if that is given.
const StoredCheckpoint& select_checkpoint(const NamedJob& job, std::optional<uint64_t> step);

/// Whether a server has added to or taken from the checkpoint's files, going by a later listing.
bool has_changed(const StoredCheckpoint& checkpoint, const StoredJob& now);

/// If the checkpoint is pruned before all its parts are open, this selects again. A server's part
/// does not stay open, so the same goes for a failure in `read`.
std::shared_ptr<const CheckpointReader> open_checkpoint(
    const Selection& selection,
    const std::function<void(const std::shared_ptr<const CheckpointReader>&)>& read = nullptr);

}  // namespace shardstep::ckpt
