#include "server/shard/shard_budget.h"

#include <algorithm>
#include <map>

#include "common/wire/quantize.h"
#include "server/shard/reducer.h"
#include "server/store/push_staging.h"

namespace shardstep {
namespace {

/// Two versions of the weights and of the optimizer's usual state.
uint64_t copies_held(const JobSpec& spec, const TensorSpec& tensor) {
  if (steps_on_workers(spec)) return 3;  // Two versions, and the snapshot that is arriving.
  const uint64_t averages = spec.ema_decay != 0 && tensor.kind != TensorKind::Frozen ? 1 : 0;
  if (tensor.kind != TensorKind::Parameter) return 2 * (1 + averages);
  const bool is_adam =
      spec.optimizer == OptimizerKind::Adam || spec.optimizer == OptimizerKind::AdamW;
  const uint64_t usual_state_arrays = is_adam ? 2 : 1;
  return 2 * (1 + usual_state_arrays + averages) +
         (spec.bf16_weights || spec.codec != Codec::None ? 1 : 0);
}

bool is_pushed(const JobSpec& spec, const TensorSpec& tensor) {
  return tensor.kind == TensorKind::Parameter && !steps_on_workers(spec);
}

/// An elastic step can do with two slots and the sum of those before them. A job of local steps
/// takes as many workers as there is room for.
uint64_t fewest_gradients(const JobSpec& spec) {
  return is_open(spec) ? std::min(spec.world_size, 3U) : spec.world_size;
}

uint64_t row_bytes(const JobSpec& spec, uint64_t limit) {
  // A row, its state and their copies for the restore point. Only a table has no end.
  constexpr uint64_t kBytesPerSparseValue = 6 * sizeof(float);
  uint64_t rows = 0;
  // A worker that starts is sent every row of a Sparse tensor at once.
  uint64_t outbound = 0;
  for (const TensorSpec& tensor : spec.tensors) {
    if (tensor.kind == TensorKind::Table) rows = limit;
    if (tensor.kind != TensorKind::Sparse) continue;
    const uint64_t values = element_count(tensor) / spec.addresses.size();
    rows += std::min(limit - rows, values * kBytesPerSparseValue);
    outbound += values * sizeof(float) + tensor.shape[0] / spec.addresses.size() * sizeof(int64_t);
  }
  return std::min(rows, UINT64_MAX / 2) + outbound;
}

}  // namespace

ShardBudget::ShardBudget(const JobSpec& spec, const Placement& placement, uint32_t index,
                         uint64_t free, std::optional<uint64_t> table_memory, bool is_backup)
    : for_rows(table_memory.value_or(free / 4)), window(spec.world_size) {
  total = PushStaging::bookkeeping_bytes(placement.of_shard(index).size(), staged_slots(spec)) +
          Placement::size_for(spec) + Reducer::bytes_needed(spec) + row_bytes(spec, for_rows);
  std::map<uint32_t, uint64_t> pushed;  // By fragment. A round has only one.
  uint64_t gradient = 0;
  uint64_t sums = 0;
  for (const uint32_t id : placement.of_shard(index)) {
    const Chunk& chunk = placement.chunks()[id];
    const TensorSpec& tensor = spec.tensors[chunk.segments[0].tensor];
    total += chunk.bytes * copies_held(spec, tensor);
    if (!is_pushed(spec, tensor)) continue;
    sums += chunk.bytes;
    pushed[chunk.fragment] +=
        spec.codec == Codec::None ? chunk.bytes : quantized_size(spec.codec, chunk.segments);
    gradient = std::max(gradient, pushed[chunk.fragment]);
  }
  if (is_backup) {
    // The sums of the round that it takes, and of the next. Without rounds it only has files.
    total = replicates_rounds(spec) ? total + 2 * sums : 0;
    return;
  }
  if (replicates_rounds(spec)) total += sums;

  uint64_t gradients = spec.world_size;
  if (const uint64_t room = free - std::min(free, total); gradient * gradients > room) {
    gradients = std::max(fewest_gradients(spec), room / 2 / gradient);
    if (gradients < spec.world_size) window = static_cast<uint32_t>(gradients - 1);
  }
  total += gradient * gradients;
}

uint64_t ShardBudget::estimate(const JobSpec& spec) {
  uint64_t bytes = 0;
  for (const TensorSpec& tensor : spec.tensors) {
    if (tensor.kind == TensorKind::Local || has_rows(tensor)) continue;
    const uint64_t copies =
        copies_held(spec, tensor) + (is_pushed(spec, tensor) ? fewest_gradients(spec) : 0);
    bytes += element_count(tensor) * dtype_size(wire_dtype(tensor)) * copies;
  }
  return bytes / spec.addresses.size();
}

}  // namespace shardstep
