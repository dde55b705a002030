#include "server/store/weight_store.h"

#include "common/wire/bf16_payload.h"
#include "common/wire/quantize.h"

namespace shardstep {

const Chunk& checked_chunk(const ShardLayout& layout, const msg::Push& push, const Bytes& payload) {
  expect(push.chunk < layout.placement->chunks().size(),
         "a push names a chunk that does not exist");
  const Chunk& chunk = layout.placement->chunks()[push.chunk];
  expect(chunk.shard == layout.shard, "a push went to the wrong shard");
  if (push.codec != Codec::None) {
    expect(push.codec == layout.spec->codec && !chunk.is_buffer &&
               payload.size() == quantized_size(push.codec, chunk.segments),
           "a quantised push does not fit the job");
    return chunk;
  }
  const bool may_be_narrow = layout.spec->bf16_gradients && !chunk.is_buffer;
  expect(payload.size() == chunk.bytes || (may_be_narrow && payload.size() == chunk.bytes / 2),
         "a push has the wrong size");
  return chunk;
}

Bytes weights_to_send(const ShardLayout& layout, const ChunkValues& values, bool has_base,
                      msg::Data& data) {
  if (!layout.narrows(layout.placement->chunks()[data.chunk])) return values.weights;
  if (layout.spec->codec == Codec::None)
    return values.narrow.empty() ? to_bf16(values.weights, layout.outbound) : values.narrow;
  data.version = values.version;
  if (!has_base || values.narrow.empty()) return values.weights;
  data.base = values.base;
  data.codec = layout.spec->codec;
  return values.narrow;
}

void send_state(const ShardContext& context, RowStore& rows, const ShardContents& contents,
                uint32_t seat, const msg::Fetch& request) {
  for (size_t index = 0; index < contents.values.size(); ++index) {
    const Bytes& block = contents.values[index].state.at(request.array);
    if (block.empty()) continue;
    msg::Data data{.round = request.round, .chunk = context.layout.chunk_ids()[index]};
    for (const Segment& segment : context.layout.chunk(index).segments) {
      if (!has_array(contents.index.arrays[segment.tensor], request.array)) {
        data.unchanged.push_back(segment.tensor);
      }
    }
    context.tell(seat, std::move(data), block);
  }
  msg::Done done;
  done.round = request.round;
  done.index = std::make_unique<StateIndex>(contents.index);
  if (const auto& state = contents.worker_state) {
    for (const Run& run : state->runs)
      context.tell(seat, msg::StateRun{.tensor = run.tensor, .first = run.first}, run.data);
    if (context.layout.shard == 0) done.state = state->tensors;
  }
  rows.send_state(seat, request.array, done);
}

}  // namespace shardstep
