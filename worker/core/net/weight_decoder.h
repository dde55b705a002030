#pragma once

#include <map>

#include "common/job/placement.h"
#include "common/wire/message.h"

namespace shardstep {

/// Makes float32 of the chunks that come down. In a job with a codec it keeps the last weights of
/// each, since the next come as a difference from them.
class WeightDecoder {
 public:
  /// Throws ProtocolError unless the payload fits.
  Bytes decode(const JobSpec& spec, const Chunk& chunk, const msg::Data& data,
               const Bytes& payload);
  /// No chunk that has come will now be sent again from the same base.
  void end_round() { replaced_.clear(); }

 private:
  struct Held {
    uint64_t version = 0;
    Bytes weights;
  };

  BytePool pool_;
  // By chunk.
  std::map<uint32_t, Held> latest_;
  std::map<uint32_t, Held> replaced_;
};

}  // namespace shardstep
