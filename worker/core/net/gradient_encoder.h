#pragma once

#include <map>
#include <span>
#include <vector>

#include "worker/core/net/client_events.h"

namespace shardstep {

/// Rounds gradients to bfloat16 as they leave. With feedback, what the rounding loses in one step
/// is added to the next, so that over many steps the servers get the true sum.
class GradientEncoder {
 public:
  explicit GradientEncoder(bool with_feedback) : with_feedback_(with_feedback) {}

  Bytes narrow(const OutgoingChunk& gradient);
  /// The round is over. `applied` has the revision of each chunk that counted, and is empty if none
  /// did. A push that was replaced, given up or skipped leaves no error behind.
  void end_round(std::span<const uint32_t> applied);

 private:
  struct Errors {
    Bytes owed;
    /// What is to be owed if this revision counts.
    Bytes next;
    uint32_t revision = 0;
  };

  bool with_feedback_;
  BytePool pool_;
  /// By chunk.
  std::map<uint32_t, Errors> errors_;
};

}  // namespace shardstep
