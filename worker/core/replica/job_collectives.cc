#include "worker/core/replica/job_collectives.h"

#include <algorithm>
#include <cstring>

#include "common/wire/bf16_payload.h"

namespace shardstep {

void JobCollectives::post(OutgoingPiece piece) const {
  worker_.session().post([piece = std::move(piece)](Client& client, Time now) mutable {
    client.reduce(std::move(piece), now);
  });
}

JobCollectives::Ticket JobCollectives::start(const std::string& what, Combiner combiner,
                                             const Integers& values) {
  msg::Reduce header{.group = integer_group(),
                     .sequence = ++integer_sequence_,
                     .what = what,
                     .combiner = combiner,
                     .dtype = DType::Int64};
  for (size_t first = 0; first < values.size(); first += integers_per_piece(), ++header.piece) {
    const size_t count = std::min(integers_per_piece(), values.size() - first);
    header.bytes = static_cast<uint32_t>(count * sizeof(int64_t));
    post({shard_of(header, worker_.spec), header, Bytes::copy_of(&values[first], header.bytes)});
  }
  return {header.sequence, values.size()};
}

JobCollectives::Integers JobCollectives::finish(const Ticket& ticket) {
  Integers values(ticket.count);
  uint32_t piece = 0;
  for (size_t first = 0; first < values.size(); first += integers_per_piece()) {
    const Bytes result = worker_.session().take_result({integer_group(), ticket.sequence, piece++});
    expect(!result.empty(), "a collective has no result");
    std::memcpy(&values[first], result.data(), result.size());
  }
  return values;
}

void JobCollectives::send_chunk(uint32_t chunk, std::span<const TensorView> gradients) {
  const Chunk& layout = worker_.placement->chunks()[chunk];
  const bool narrows = worker_.spec.bf16_gradients;
  const msg::Reduce header{.group = chunk_group(),
                           .sequence = chunk_sequence_,
                           .piece = chunk,
                           .what = "backward()",
                           .dtype = narrows ? DType::BFloat16 : DType::Float32,
                           .scale = static_cast<float>(1.0 / worker_.spec.world_size),
                           .bytes = narrows ? layout.bytes / 2 : layout.bytes,
                           .codec = worker_.spec.codec};
  Bytes& residual = residuals_[chunk];
  if (header.codec != Codec::None && residual.empty()) residual = pool_.take_zeroed(layout.bytes);
  const auto is_there = [&](const Segment& each) {
    return static_cast<bool>(gradients[each.tensor]);
  };
  if (std::none_of(layout.segments.begin(), layout.segments.end(), is_there)) {
    worker_.packer->flush();  // To keep the order.
    return post({.shard = layout.shard, .header = header, .residual = residual});
  }
  worker_.packer->pack(
      chunk, 0, gradients,
      [this, header, narrows, residual, shard = layout.shard](OutgoingChunk packed) {
        post({.shard = shard,
              .header = header,
              .payload = narrows ? to_bf16(packed.payload, pool_) : std::move(packed.payload),
              .residual = residual});
      });
}

Bytes JobCollectives::average_of(uint32_t chunk) {
  Bytes result = worker_.session().take_result({chunk_group(), chunk_sequence_, chunk});
  return worker_.spec.bf16_gradients && !result.empty() ? from_bf16(result, pool_) : result;
}

void JobCollectives::abstain() {
  ++joins_;
  integer_sequence_ = chunk_sequence_ = 0;
  worker_.session().post(
      [below = integer_group()](Client& client, Time) { client.abstain({.below = below}); });
}

}  // namespace shardstep
