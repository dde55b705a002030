#pragma once

#include <array>
#include <functional>
#include <span>

#include "common/job/placement.h"
#include "common/memory/bytes.h"

// float32 values as they travel in 8 or 4 bits. Each segment is cut into blocks of 128 values. A
// block is a float32 scale, and then its values as multiples of that, from -127 to 127 or from -7
// to 7. In 4 bits, byte i has value i in its low half and value i + 64 in its high half. A short
// block leaves out the bytes that it does not need.
//
// A block with a value that is not finite has a scale of NaN, and so arrives as NaN throughout.
// Every CPU gives the same bits, and so does every way of cutting a tensor into chunks.

namespace shardstep {

/// What quantize() is given, and how it rounds. The arrays all have the same segments.
struct QuantizeInput {
  Bytes values;
  /// Unless it is empty, it is subtracted from the values.
  Bytes base;
  /// For error feedback: `owed` is added to the values, and what the rounding loses goes into
  /// `lost`. They may be the same. Without a `base`.
  Bytes owed;
  Bytes lost;
  /// Gives a tensor's seed. With it the rounding is stochastic, and so right on average.
  std::function<uint64_t(uint32_t tensor)> seed;
};

size_t quantized_size(Codec codec, std::span<const Segment> segments);

Bytes quantize(Codec codec, std::span<const Segment> segments, const QuantizeInput& input,
               const BytePool& pool);

/// The values, each added to its `base` unless that is empty. Gaps between segments are zero.
/// Throws ProtocolError unless the payload fits.
Bytes dequantize(Codec codec, std::span<const Segment> segments, const Bytes& payload,
                 const Bytes& base, const BytePool& pool);

/// Of a payload that quantize() has made.
bool is_finite(Codec codec, std::span<const Segment> segments, const Bytes& payload);

/// For a payload that is one run of float32 values.
inline std::array<Segment, 1> one_segment(size_t bytes) {
  return {{{.count = static_cast<uint32_t>(bytes / sizeof(float))}}};
}

}  // namespace shardstep
