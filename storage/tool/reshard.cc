#include "storage/reshard.h"

#include <fmt/format.h>

#include "common/text.h"
#include "storage/tool/destination.h"
#include "storage/tool/report.h"
#include "storage/tool/selection.h"
#include "storage/verify.h"

namespace shardstep::ckpt {
namespace {

void say(const std::string& text) { fmt::print(stderr, "shardstep-ckpt: {}\n", text); }

/// Opens the chosen checkpoints at once, so that a live server cannot prune one before its turn.
std::vector<CheckpointReader> open_all(const Selection& selection) {
  for (int attempt = 1;; ++attempt) {
    const NamedJob job = select_job(selection);
    const StoredCheckpoint* current = &select_checkpoint(job, selection.step);
    try {
      std::vector<CheckpointReader> opened;
      opened.emplace_back(*current);
      for (const StoredCheckpoint& stored : job.stored.checkpoints) {
        if (selection.step || !stored.complete() || stored.name.serial >= current->name.serial)
          continue;
        current = &stored;
        opened.emplace_back(stored);
      }
      return opened;
    } catch (const DataError&) {
      if (attempt == kAttempts || !has_changed(job.stored, *current)) throw;
    }
  }
}

/// Returns the job's new folders.
StoredJob copy_out(const Options& options, const std::string& job) {
  const std::vector<CheckpointReader> originals = open_all(options.selection);
  const Destination destination(options.out, options.shards, job);
  std::vector<CheckpointName> names;
  for (const CheckpointReader& original : originals) {
    say(fmt::format("copying {}.", original.label()));
    names.push_back(copy_checkpoint(original, digest_of(original), destination.folders()).name);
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
