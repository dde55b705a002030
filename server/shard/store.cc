#include "server/shard/store.h"

#include "common/wire/bf16_payload.h"

namespace shardstep {

const Chunk& checked_chunk(const Share& share, const msg::Push& push, const Bytes& payload) {
  expect(push.chunk < share.placement->chunks().size(), "a push names a chunk that does not exist");
  const Chunk& chunk = share.placement->chunks()[push.chunk];
  expect(chunk.shard == share.shard, "a push went to the wrong shard");
  const bool may_be_narrow = share.spec->bf16_gradients && !chunk.is_buffer;
  expect(payload.size() == chunk.bytes || (may_be_narrow && payload.size() == chunk.bytes / 2),
         "a push has the wrong size");
  return chunk;
}

Bytes weights_to_send(const Share& share, size_t index, const ChunkValues& values) {
  if (!share.narrows(share.chunk(index))) return values.weights;
  return values.narrow.empty() ? to_bf16(values.weights, share.outbound) : values.narrow;
}

void send_state(const ShardParts& parts, RowStore& rows, const Contents& contents, uint32_t seat,
                const msg::Fetch& request) {
  for (size_t index = 0; index < contents.values.size(); ++index) {
    const Bytes& block = contents.values[index].state.at(request.array);
    if (block.empty()) continue;
    msg::Data data{.round = request.round, .chunk = parts.share.chunk_ids()[index]};
    for (const Segment& segment : parts.share.chunk(index).segments) {
      if (!has_array(contents.index.arrays[segment.tensor], request.array)) {
        data.unchanged.push_back(segment.tensor);
      }
    }
    parts.tell(seat, std::move(data), block);
  }
  msg::Done done;
  done.round = request.round;
  done.index = std::make_unique<StateIndex>(contents.index);
  rows.send_state(seat, request.array, done);
}

}  // namespace shardstep
