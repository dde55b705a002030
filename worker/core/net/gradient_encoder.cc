#include "worker/core/net/gradient_encoder.h"

#include "common/wire/bf16_payload.h"
#include "common/wire/quantize.h"

namespace shardstep {

Bytes GradientEncoder::encode(const JobSpec& spec, const Chunk& layout, const OutgoingChunk& chunk,
                              uint64_t seed) {
  if (!chunk.is_gradient || chunk.is_quantized) return chunk.payload;
  if (spec.codec != Codec::None) return quantize(spec.codec, layout, chunk, seed);
  return spec.bf16_gradients ? narrow(chunk) : chunk.payload;
}

ErrorFeedback::Errors GradientEncoder::errors_for(const OutgoingChunk& gradient) {
  const size_t size = gradient.payload.size();
  if (!feedback_.has(gradient.chunk))
    feedback_.add(gradient.chunk, pool_.take(size), pool_.take(size));
  return feedback_.for_push(gradient.chunk, gradient.revision);
}

Bytes GradientEncoder::narrow(const OutgoingChunk& gradient) {
  if (!with_feedback_) return to_bf16(gradient.payload, pool_);
  const auto [owed, lost] = errors_for(gradient);
  return to_bf16(gradient.payload, owed, lost, pool_);
}

Bytes GradientEncoder::quantize(Codec codec, const Chunk& layout, const OutgoingChunk& gradient,
                                uint64_t seed) {
  QuantizeInput input{.values = gradient.payload};
  if (with_feedback_) {
    const auto [owed, lost] = errors_for(gradient);
    input.owed = owed;
    input.lost = lost;
  } else {
    input.seed = [seed](uint32_t /*tensor*/) { return seed; };
  }
  return shardstep::quantize(codec, layout.segments, input, pool_);
}

}  // namespace shardstep
