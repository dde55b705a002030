#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <span>
#include <string>

#include "storage/checkpoint/checkpoint.h"

// Every call throws DataError, or UnavailableError if a server holds a folder that it must write.

namespace shardstep {

/// Writes `original` as one part in each folder, under the same serial and step. It marks nothing.
StoredCheckpoint respread(const CheckpointReader& original, std::span<const JobFolder> folders);

/// The same, and reads the copy back. `digest` is the original's digest_of().
StoredCheckpoint copy_checkpoint(const CheckpointReader& original, uint64_t digest,
                                 std::span<const JobFolder> folders);

/// The folders server-0, server-1 and so on that exist in `parent`.
std::vector<std::filesystem::path> server_dirs_in(const std::filesystem::path& parent);

/// Rewrites each complete checkpoint of `job` that has another number of shards, for the folders
/// server-0 to server-(shards - 1) of `parent`. Originals go only once all copies are verified and
/// marked. It may be killed at any moment, and run again with any number of shards.
///
/// The copies have one part for each shard, and the records of the old servers go. So a job with
/// replicas regains them at its next run.
///
/// A damaged checkpoint is reported through `say` and loses its mark, as long as another is whole.
/// One that cannot be read for any other reason stops it before it changes a file.
/// Returns false, and takes no lock, if there is nothing to do.
bool reshard_in_place(const std::filesystem::path& parent, const std::string& job, uint32_t shards,
                      const std::function<void(const std::string&)>& say,
                      rocksdb::Env* env = nullptr);

/// reshard_in_place() for `job` and for every job named `job`/..., before their servers start.
/// `parent` need not exist.
void reshard_for_run(const std::filesystem::path& parent, const std::string& job, uint32_t shards,
                     const std::function<void(const std::string&)>& say);

}  // namespace shardstep
