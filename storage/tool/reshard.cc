#include "storage/checkpoint/reshard.h"

#include <fmt/format.h>

#include "common/base/text.h"
#include "storage/checkpoint/verify.h"
#include "storage/tool/destination_folders.h"
#include "storage/tool/report.h"
#include "storage/tool/selection.h"

namespace shardstep::ckpt {
namespace {

/// The checkpoints to copy, newest first.
struct Originals {
  StoredJob job;
  /// Opened at once, so that a live server cannot prune one before its turn.
  std::vector<CheckpointReader> opened;
  /// The older ones, for which there may be no file descriptors.
  std::vector<StoredCheckpoint> unopened;
};

Originals open_originals(const Selection& selection) {
  constexpr size_t kOpenFiles = 64;
  for (int attempt = 1;; ++attempt) {
    const NamedJob job = select_job(selection);
    const StoredCheckpoint* current = &select_checkpoint(job, selection.step);
    try {
      Originals originals{job.stored};
      originals.opened.emplace_back(*current, warn);
      size_t files = current->name.shards;
      for (const StoredCheckpoint& stored : job.stored.checkpoints) {
        if (selection.step || !stored.complete() || stored.name.serial >= current->name.serial)
          continue;
        current = &stored;
        files += stored.name.shards;
        if (files <= kOpenFiles) {
          originals.opened.emplace_back(stored, warn);
        } else {
          originals.unopened.push_back(stored);
        }
      }
      return originals;
    } catch (const DataError&) {
      if (attempt == kAttempts || !has_changed(*current, StoredJob(job.stored.folders))) throw;
    }
  }
}

/// Nothing if it has been pruned since `job` was listed.
std::optional<CheckpointReader> open_if_kept(const StoredJob& job, const StoredCheckpoint& stored) {
  try {
    return CheckpointReader(stored, warn);
  } catch (const DataError&) {
    if (!has_changed(stored, StoredJob(job.folders))) throw;
    return std::nullopt;
  }
}

/// Returns the job's new folders.
StoredJob copy_out(const Options& options, const std::string& job) {
  const Originals originals = open_originals(options.selection);
  const DestinationFolders destination(options.out, options.shards, job);
  std::vector<CheckpointName> names;
  const auto copy = [&](const CheckpointReader& original) {
    say(fmt::format("copying {}.", original.label()));
    names.push_back(copy_checkpoint(original, digest_of(original), destination.folders()).name);
  };
  for (const CheckpointReader& original : originals.opened) copy(original);
  for (const StoredCheckpoint& stored : originals.unopened) {
    const std::optional<CheckpointReader> original = open_if_kept(originals.job, stored);
    if (!original) break;  // The older ones went before it.
    copy(*original);
  }
  for (const CheckpointName& name : names) destination.mark(name);
  return find_job(destination.data_dirs(), job);
}

StoredJob rewrite(const Options& options, const std::string& job) {
  const Paths& paths = options.selection.paths;
  if (paths.size() != 1 || find_job(server_dirs_in(paths[0]), job).checkpoints.empty()) {
    throw UsageError(
        "reshard works in place only on a folder that holds server-0, server-1 and so on. For "
        "other folders, say with --out where the copy is to go.");
  }
  if (!options.shards) throw UsageError("reshard needs --shards or --out.");
  reshard_in_place(paths[0], job, *options.shards, say);
  return find_job(server_dirs_in(paths[0]), job);
}

}  // namespace

int reshard(const Options& options) {
  const NamedJob job = select_job(options.selection);
  // If no header gives the name, opening the checkpoint says why.
  const std::string name = options.selection.job || job.stored.name()
                               ? job.name
                               : open_checkpoint(options.selection)->header().spec.name;
  const NamedJob result{name,
                        options.out.empty() ? rewrite(options, name) : copy_out(options, name)};
  const CheckpointReader newest(select_checkpoint(result, std::nullopt));
  Json steps = Json::array();
  for (const StoredCheckpoint& checkpoint : result.stored.checkpoints) {
    if (checkpoint.complete()) steps.push_back(checkpoint.name.step);
  }
  const uint32_t shards = newest.header().name.shards;
  if (options.json) {
    print_json({{"job", name}, {"shards", shards}, {"steps", steps}});
  } else {
    fmt::print("job {} is saved for {}, at steps {}\n", quote(name), counted(shards, "shard"),
               cell(steps));
  }
  return 0;
}

}  // namespace shardstep::ckpt
