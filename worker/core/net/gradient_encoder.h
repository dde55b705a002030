#pragma once

#include "common/job/placement.h"
#include "worker/core/net/client_events.h"
#include "worker/core/net/error_feedback.h"

namespace shardstep {

/// Rounds gradients to bfloat16, or quantises them, as they leave.
class GradientEncoder {
 public:
  explicit GradientEncoder(bool with_feedback) : with_feedback_(with_feedback) {}

  /// The chunk as it travels in this job. Without feedback a codec rounds stochastically, from
  /// `seed`.
  Bytes encode(const JobSpec& spec, const Chunk& layout, const OutgoingChunk& chunk, uint64_t seed);
  Bytes narrow(const OutgoingChunk& gradient);
  Bytes quantize(Codec codec, const Chunk& layout, const OutgoingChunk& gradient, uint64_t seed);
  void end_round(std::span<const uint32_t> applied) { feedback_.end_round(applied); }

 private:
  ErrorFeedback::Errors errors_for(const OutgoingChunk& gradient);

  bool with_feedback_;
  BytePool pool_;
  ErrorFeedback feedback_;
};

}  // namespace shardstep
