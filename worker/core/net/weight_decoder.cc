#include "worker/core/net/weight_decoder.h"

#include "common/wire/bf16_payload.h"
#include "common/wire/quantize.h"

namespace shardstep {

Bytes WeightDecoder::decode(const JobSpec& spec, const Chunk& chunk, const msg::Data& data,
                            const Bytes& payload) {
  if (data.codec == Codec::None) {
    if (spec.bf16_weights && !chunk.is_buffer && payload.size() == chunk.bytes / 2)
      return from_bf16(payload, pool_);
    expect(payload.size() == chunk.bytes, "a chunk does not fit the job");
    if (data.version == 0) return payload;
    Held before = std::exchange(latest_[data.chunk], {data.version, payload});
    if (before.version != data.version) replaced_[data.chunk] = std::move(before);
    return payload;
  }
  Held& latest = latest_[data.chunk];
  Held& base = replaced_[data.chunk];
  if (latest.version == data.base) base = latest;
  expect(!chunk.is_buffer && !base.weights.empty() && base.version == data.base,
         "a chunk is a difference from weights that never came");
  latest = {data.version, dequantize(data.codec, chunk.segments, payload, base.weights, pool_)};
  return latest.weights;
}

}  // namespace shardstep
