#include "server/restore/assembler.h"

#include <algorithm>

#include <fmt/format.h>

#include "common/text.h"
#include "server/restore/tensor_match.h"

namespace shardstep {

Assembler::Assembler(Share share, std::shared_ptr<RowEngine> rows)
    : share_(std::move(share)),
      contents_(share_.chunk_ids().size(), share_.spec->tensors.size()),
      rows_(std::move(rows)),
      placed_(share_.spec->tensors.size()),
      stored_(share_.spec->tensors.size()) {}

Assembler::Moves Assembler::read(const PartReader& part) {
  const PartHeader& header = part.header();
  const auto places = match_tensors(header, *share_.spec);
  for (size_t i = 0; i < places.size(); ++i) {
    const auto& place = places[i];
    if (!place) continue;
    stored_[*place] = true;
    if (header.imported) continue;
    contents_.index.steps[*place] = header.index.steps.at(i);
    contents_.index.arrays[*place] = header.index.arrays.at(i);
  }
  Moves moves;
  const auto on_run = [&](const Run& run) {
    const auto& tensor = places.at(run.tensor);
    if (!tensor) return;
    const Bytes values = convert(run.data, wire_dtype(header.spec.tensors[run.tensor]),
                                 wire_dtype(share_.spec->tensors[*tensor]));
    place({*tensor, run.array, run.first, values}, moves);
  };
  part.read_all(on_run, [&](const RowSpan& rows) {
    if (const auto& tensor = places.at(rows.tensor))
      rows_->tables().write_rows({*tensor, rows.ids, rows.values});
  });
  imported_ = header.imported;
  return moves;
}

void Assembler::add(const msg::Move& move, const Bytes& values) {
  expect(move.tensor < placed_.size() && move.array >= kWeights &&
             move.array < static_cast<int>(kStateArrays) && move.first < limits::kElements,
         "moved values do not fit the job");
  Moves misplaced;
  place({move.tensor, move.array, move.first, values}, misplaced);
  expect(misplaced.empty(), "values were moved to the wrong shard");
}

void Assembler::place(const Run& run, Moves& moves) {
  const size_t width = dtype_size(wire_dtype(share_.spec->tensors[run.tensor]));
  const uint64_t end = run.first + run.data.size() / width;
  const auto& chunks = share_.placement->chunks();
  const auto& ids = share_.placement->of_tensor(run.tensor);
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
    if (chunk.shard != share_.shard) {
      moves.emplace_back(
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

Bytes& Assembler::block(uint32_t index, int array) {
  ChunkValues& values = contents_.values[index];
  Bytes& block = array == kWeights ? values.weights : values.state.at(array);
  if (block.empty()) block = share_.pool.take_zeroed(share_.chunk(index).bytes);
  return block;
}

Restored Assembler::finish() {
  std::vector<uint64_t> expected(placed_.size());
  for (uint32_t index = 0; index < contents_.values.size(); ++index) {
    block(index, kWeights);
    for (const Segment& segment : share_.chunk(index).segments) {
      expected[segment.tensor] += segment.count;
    }
  }
  for (size_t tensor = 0; tensor < placed_.size(); ++tensor) {
    for (size_t i = 0; i <= kStateArrays; ++i) {
      const bool exists =
          i == 0 ? stored_[tensor] : has_array(contents_.index.arrays[tensor], i - 1);
      if (!exists || placed_[tensor][i] == expected[tensor]) continue;
      throw DataError(
          fmt::format("some values of {} are missing.", quote(share_.spec->tensors[tensor].name)));
    }
  }
  return {std::move(contents_), std::move(rows_), imported_};
}

}  // namespace shardstep
