#include "server/store/snapshot_staging.h"

#include <algorithm>
#include <tuple>

#include <fmt/format.h>

#include "common/base/text.h"
#include "server/store/weight_store.h"

namespace shardstep {
namespace {

void sort_and_check(WorkerOptimizerState& state) {
  std::sort(state.runs.begin(), state.runs.end(), [](const Run& a, const Run& b) {
    return std::tie(a.tensor, a.first) < std::tie(b.tensor, b.first);
  });
  std::pair<uint32_t, uint64_t> end;  // Tensor and element.
  for (const Run& run : state.runs) {
    expect(run.tensor < state.tensors.size() && std::pair(run.tensor, run.first) >= end &&
               run_fits(state.tensors[run.tensor], run.first, run.data.size()),
           "optimizer state does not fit its description");
    end = {run.tensor, run.first + run.data.size() / dtype_size(state.tensors[run.tensor].dtype)};
  }
}

}  // namespace

void SnapshotStaging::add(uint32_t seat, const msg::SnapshotChunk& header, Bytes weights) {
  const Chunk& chunk = checked_chunk(context_.layout, {.chunk = header.chunk}, weights);
  expect(steps_on_workers(context_.spec) && weights.size() == chunk.bytes,
         "a snapshot does not fit the job");
  shares_[seat].weights[chunk.index_in_shard] = std::move(weights);
}

void SnapshotStaging::add(uint32_t seat, const msg::StateRun& header, Bytes values) {
  constexpr uint64_t kBookkeeping = 256;
  expect(steps_on_workers(context_.spec), "a snapshot does not fit the job");
  const uint64_t bytes = values.size() + kBookkeeping;
  const uint64_t most = std::max(most_state_bytes_, state_bytes_ + bytes);
  if (kCopies * (most - most_state_bytes_) > context_.out.server().free_memory()) {
    throw UnavailableError(fmt::format(
        "it has no room for more than {} of the optimizer's state. Use more servers, or raise its "
        "--memory.",
        format_bytes(state_bytes_)));
  }
  most_state_bytes_ = most;
  state_bytes_ += bytes;
  Share& share = shares_[seat];
  share.state_bytes += bytes;
  share.runs.push_back({header.tensor, kWeights, header.first, std::move(values)});
}

void SnapshotStaging::forward(msg::AdoptSnapshot adoption) const {
  for (const uint32_t seat : std::exchange(adoption.seats, {0})) {
    const auto share = shares_.find(seat);
    if (share == shares_.end()) continue;
    for (const auto& [index, weights] : share->second.weights)
      context_.backups.send(msg::SnapshotChunk{.chunk = context_.layout.chunk_ids()[index]},
                            weights);
    for (const Run& run : share->second.runs)
      context_.backups.send(msg::StateRun{.tensor = run.tensor, .first = run.first}, run.data);
  }
  context_.backups.send(adoption);
}

ShardContents SnapshotStaging::take(msg::AdoptSnapshot adoption, ShardContents last) {
  const auto is_set = [](const ChunkValues& values) { return !values.weights.empty(); };
  expect(steps_on_workers(context_.spec) &&
             std::all_of(last.values.begin(), last.values.end(), is_set),
         "a snapshot is out of turn");
  validate_state(adoption.state);
  WorkerOptimizerState state{.tensors = std::move(adoption.state)};
  for (const uint32_t seat : adoption.seats) {
    const auto entry = shares_.extract(seat);
    if (!entry) continue;
    const Share& share = entry.mapped();
    state_bytes_ -= share.state_bytes;
    for (const auto& [index, weights] : share.weights) last.values[index].weights = weights;
    state.runs.insert(state.runs.end(), share.runs.begin(), share.runs.end());
  }
  sort_and_check(state);
  last.worker_state = std::make_shared<const WorkerOptimizerState>(std::move(state));
  return last;
}

}  // namespace shardstep
