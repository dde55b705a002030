#include "server/shard/checkpoint_loader.h"

#include <algorithm>

#include <fmt/format.h>

#include "common/base/text.h"
#include "server/shard/tensor_match.h"

namespace shardstep {

CheckpointLoader::CheckpointLoader(ShardLayout layout, std::shared_ptr<RowEngine> rows)
    : layout_(std::move(layout)),
      contents_(layout_.chunk_ids().size(), layout_.spec->tensors.size()),
      rows_(std::move(rows)),
      placed_(layout_.spec->tensors.size()),
      stored_(layout_.spec->tensors.size()) {}

void CheckpointLoader::open(std::shared_ptr<const PartReader> part) {
  part_ = std::move(part);
  const PartHeader& header = part_->header();
  places_ = match_tensors(header, *layout_.spec);
  for (size_t i = 0; i < places_.size(); ++i) {
    const auto& place = places_[i];
    if (!place) continue;
    stored_[*place] = true;
    if (header.imported) continue;
    contents_.index.steps[*place] = header.index.steps.at(i);
    contents_.index.arrays[*place] = header.index.arrays.at(i);
  }
  imported_ = header.imported;
  if (steps_on_workers(header.spec)) read_worker_state();
  // Rows never move. They come first so that all shards read theirs at once, whatever the window.
  for (const Section& section : part_->sections()) {
    if (section.array != kRows) continue;
    for (auto next = part_->rows(section.tensor); const auto batch = next();) {
      if (const auto& tensor = places_.at(section.tensor))
        rows_->tables().write_rows({*tensor, batch->ids, batch->values});
    }
  }
}

void CheckpointLoader::read_worker_state() {
  WorkerOptimizerState state;
  const std::vector<TensorSpec>& tensors = part_->header().spec.tensors;
  for (uint32_t tensor = 0; tensor < tensors.size(); ++tensor) {
    if (tensors[tensor].kind != TensorKind::State) continue;
    for (auto next = part_->runs(tensor, kWeights); auto run = next();) {
      run->tensor = static_cast<uint32_t>(state.tensors.size());
      state.runs.push_back(std::move(*run));
    }
    state.tensors.push_back(tensors[tensor]);
  }
  contents_.worker_state = std::make_shared<const WorkerOptimizerState>(std::move(state));
}

bool CheckpointLoader::read_run() {
  while (part_) {
    if (const std::optional<Run> run = runs_ ? runs_() : std::nullopt) {
      const auto& tensor = places_.at(run->tensor);
      if (!tensor) continue;
      const Bytes values = convert(run->data, wire_dtype(part_->header().spec.tensors[run->tensor]),
                                   wire_dtype(layout_.spec->tensors[*tensor]));
      place({*tensor, run->array, run->first, values});
      return true;
    }
    runs_ = nullptr;
    if (next_section_ == part_->sections().size()) {
      part_.reset();
    } else if (const Section& section = part_->sections()[next_section_++];
               section.array != kRows && places_.at(section.tensor)) {
      runs_ = part_->runs(section.tensor, section.array);
    }
  }
  return false;
}

CheckpointLoader::Moves CheckpointLoader::read(uint64_t window) {
  // What a message costs beside its values, and more than any element.
  constexpr uint64_t kMessageBytes = 4096;
  Moves moves;
  for (uint64_t room = std::max(window, kMessageBytes);;) {
    while (outgoing_.empty() && read_run()) continue;
    if (outgoing_.empty() || room < kMessageBytes) return moves;
    auto& [move, values] = outgoing_.front();
    const size_t width = dtype_size(wire_dtype(layout_.spec->tensors[move.tensor]));
    const size_t size = std::min<uint64_t>(values.size(), room / width * width);
    moves.emplace_back(move, values.slice(0, size));
    room -= std::min(room, size + kMessageBytes);
    move.first += size / width;
    values = values.slice(size, values.size() - size);
    if (values.empty()) outgoing_.pop_front();
  }
}

void CheckpointLoader::add(const msg::Move& move, const Bytes& values) {
  expect(move.tensor < placed_.size() && move.array >= kWeights &&
             move.array < static_cast<int>(kStoredArrays) && move.first < limits::kElements,
         "moved values do not fit the job");
  const size_t waiting = outgoing_.size();
  place({move.tensor, move.array, move.first, values});
  expect(outgoing_.size() == waiting, "values were moved to the wrong shard");
}

void CheckpointLoader::place(const Run& run) {
  const size_t width = dtype_size(wire_dtype(layout_.spec->tensors[run.tensor]));
  const uint64_t end = run.first + run.data.size() / width;
  const auto& chunks = layout_.placement->chunks();
  const auto& ids = layout_.placement->of_tensor(run.tensor);
  auto id = std::partition_point(ids.begin(), ids.end(), [&](uint32_t each) {
    const Segment& segment = segment_of(chunks[each], run.tensor);
    return segment.first + segment.count <= run.first;
  });
  for (; id != ids.end(); ++id) {
    const Chunk& chunk = chunks[*id];
    const Segment& segment = segment_of(chunk, run.tensor);
    if (segment.first >= end) break;
    const uint64_t first = std::max(segment.first, run.first);
    const uint64_t count = std::min(segment.first + segment.count, end) - first;
    const Bytes piece = run.data.slice((first - run.first) * width, count * width);
    if (chunk.shard != layout_.shard) {
      outgoing_.emplace_back(
          msg::Misplaced{
              .shard = chunk.shard, .tensor = run.tensor, .array = run.array, .first = first},
          Bytes::copy_of(piece.data(), piece.size()));
      continue;
    }
    std::byte* target = block(chunk.index_in_shard, run.array).data() + segment.offset;
    std::copy_n(piece.data(), piece.size(), target + (first - segment.first) * width);
    placed_[run.tensor].at(run.array + 1) += count;
  }
}

Bytes& CheckpointLoader::block(uint32_t index, int array) {
  ChunkValues& values = contents_.values[index];
  Bytes& block = array == kWeights ? values.weights : values.state.at(array);
  if (block.empty()) block = layout_.pool.take_zeroed(layout_.chunk(index).bytes);
  return block;
}

LoadedShard CheckpointLoader::finish() {
  std::vector<uint64_t> expected(placed_.size());
  for (uint32_t index = 0; index < contents_.values.size(); ++index) {
    block(index, kWeights);
    for (const Segment& segment : layout_.chunk(index).segments) {
      expected[segment.tensor] += segment.count;
    }
  }
  for (size_t tensor = 0; tensor < placed_.size(); ++tensor) {
    for (size_t i = 0; i <= kStoredArrays; ++i) {
      const bool exists =
          i == 0 ? stored_[tensor] : has_array(contents_.index.arrays[tensor], i - 1);
      if (!exists || placed_[tensor][i] == expected[tensor]) continue;
      throw DamageError(
          fmt::format("some values of {} are missing.", quote(layout_.spec->tensors[tensor].name)));
    }
  }
  return {std::move(contents_), std::move(rows_), imported_};
}

}  // namespace shardstep
