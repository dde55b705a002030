#include <chrono>

#include <fmt/format.h>

#include "common/base/text.h"
#include "storage/checkpoint/spread.h"
#include "storage/checkpoint/verify.h"
#include "storage/tool/arrays.h"
#include "storage/tool/destination_folders.h"
#include "storage/tool/report.h"

namespace shardstep::ckpt {
namespace {

/// Holds the job to what a server would accept, whichever cluster comes to run it.
void validate_alone(JobSpec spec) {
  spec.world_size = 1;
  spec.chunk_bytes = limits::kMaxChunkBytes;
  spec.timeout_ms = limits::kMinTimeoutMs;
  spec.server_ids = {1};
  spec.addresses = {"any"};
  validate(spec);
}

PartHeader header_for(const std::string& job, const Arrays& arrays) {
  const auto now = std::chrono::system_clock::now().time_since_epoch();
  PartHeader header{.name = {.serial = 1},
                    .job_id = random_id(),
                    .time_ms = std::chrono::duration_cast<std::chrono::milliseconds>(now).count(),
                    .spec = {.name = job},
                    .imported = true};
  for (const auto& [name, array] : arrays) {
    header.spec.tensors.push_back(
        {.name = name, .shape = array.shape, .dtype = array.dtype, .kind = TensorKind::Buffer});
  }
  header.index.steps.resize(arrays.size());
  header.index.arrays.resize(arrays.size());
  header.progress.group_of.assign(arrays.size(), -1);
  validate_alone(header.spec);
  return header;
}

void read_runs(const Arrays& arrays, const std::function<void(const Run&)>& on_run) {
  uint32_t tensor = 0;
  for (const auto& [name, array] : arrays) {
    uint64_t first = 0;
    for (auto next = array.open(); const auto piece = next();) {
      on_run({tensor, kWeights, first, *piece});
      first += piece->size() / dtype_size(array.dtype);
    }
    ++tensor;
  }
}

}  // namespace

int import_file(const Options& options) {
  const std::string job = options.selection.job.value_or("");
  const Arrays arrays = arrays_of(options.file);
  if (arrays.empty()) throw DataError(quote(options.file.string()) + " holds no tensors.");
  PartHeader header = header_for(job, arrays);

  const DestinationFolders destination(options.selection.paths, options.shards, job);
  const StoredCheckpoint stored = spread(
      std::move(header),
      [&](const auto& on_run, const auto& /*on_rows*/) { read_runs(arrays, on_run); },
      destination.folders());
  const CheckpointReader checkpoint(stored);
  digest_of(checkpoint);  // Reads it back.
  destination.mark(stored.name);

  Json report = describe(checkpoint);
  report.update(Json{{"tensors", arrays.size()},
                     {"bytes", stored.bytes()},
                     {"data_dirs", destination.data_dirs()}});
  if (options.json) {
    print_json(report);
  } else {
    fmt::print("imported job {} for {}: {}, {}\n", quote(job), counted(stored.name.shards, "shard"),
               counted(arrays.size(), "tensor"), format_bytes(stored.bytes()));
  }
  return 0;
}

}  // namespace shardstep::ckpt
