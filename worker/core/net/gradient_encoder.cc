#include "worker/core/net/gradient_encoder.h"

#include "common/wire/bf16_payload.h"

namespace shardstep {

Bytes GradientEncoder::narrow(const OutgoingChunk& gradient) {
  if (!with_feedback_) return to_bf16(gradient.payload, pool_);
  Errors& errors = errors_[gradient.chunk];
  if (errors.owed.empty()) {
    errors.owed = pool_.take_zeroed(gradient.payload.size());
    errors.next = pool_.take(gradient.payload.size());
  }
  errors.revision = gradient.revision;
  return to_bf16(gradient.payload, errors.owed, errors.next, pool_);
}

void GradientEncoder::end_round(std::span<const uint32_t> applied) {
  for (auto& [chunk, errors] : errors_) {
    const uint32_t sent = std::exchange(errors.revision, 0);
    if (sent != 0 && chunk < applied.size() && applied[chunk] == sent)
      std::swap(errors.owed, errors.next);
  }
}

}  // namespace shardstep
