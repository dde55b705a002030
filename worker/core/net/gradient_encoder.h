#pragma once

#include "common/job/placement.h"
#include "worker/core/net/client_events.h"
#include "worker/core/net/error_feedback.h"

namespace shardstep {

/// Rounds gradients to bfloat16, or quantises them, as they leave.
class GradientEncoder {
 public:
  explicit GradientEncoder(bool with_feedback) : with_feedback_(with_feedback) {}

  Bytes narrow(const OutgoingChunk& gradient);
  /// Without feedback it rounds stochastically, from `seed`.
  Bytes quantize(Codec codec, const Chunk& layout, const OutgoingChunk& gradient, uint64_t seed);
  void end_round(std::span<const uint32_t> applied) { feedback_.end_round(applied); }

 private:
  ErrorFeedback::Errors errors_for(const OutgoingChunk& gradient);

  bool with_feedback_;
  BytePool pool_;
  ErrorFeedback feedback_;
};

}  // namespace shardstep
