#include "common/wire/quantize.h"

#include <cmath>
#include <cstring>

#include "common/base/arithmetic.h"
#include "common/base/expect.h"
#include "common/wire/quantize_kernels.h"

namespace shardstep {
namespace {

using kernels::kScaleBlock;

static_assert(kBlockElements % kScaleBlock == 0);

int bits_of(Codec codec) {
  expect(codec == Codec::Int8 || codec == Codec::Int4, "a payload has an unknown codec");
  return codec == Codec::Int8 ? 8 : 4;
}

size_t size_of(int bits, const Segment& segment) {
  const size_t rest = segment.count % kScaleBlock;
  return segment.count / kScaleBlock * kernels::block_bytes(bits, kScaleBlock) +
         (rest == 0 ? 0 : kernels::block_bytes(bits, rest));
}

float* place_in(const Bytes& array, const Segment& segment) {
  return array.empty() ? nullptr : array.at<float>(segment.offset);
}

}  // namespace

size_t quantized_size(Codec codec, std::span<const Segment> segments) {
  const int bits = bits_of(codec);
  size_t size = 0;
  for (const Segment& segment : segments) size += size_of(bits, segment);
  return size;
}

Bytes quantize(Codec codec, std::span<const Segment> segments, const QuantizeInput& input,
               const BytePool& pool) {
  Bytes payload = pool.take_rounded(quantized_size(codec, segments));
  const bool subtracts = !input.base.empty();
  std::byte* out = payload.data();
  for (const Segment& segment : segments) {
    kernels::QuantizeRun run{.values = place_in(input.values, segment),
                             .addend = place_in(subtracts ? input.base : input.owed, segment),
                             .factor = subtracts ? -1.0F : 1.0F,
                             .lost = place_in(input.lost, segment)};
    if (input.seed) {
      run.seed = mix_bits(mix_bits(input.seed(segment.tensor)) + segment.tensor) +
                 segment.first / kScaleBlock;
    }
    kernels::quantize(bits_of(codec), run, segment.count, out);
    out += size_of(bits_of(codec), segment);
  }
  return payload;
}

bool is_finite(Codec codec, std::span<const Segment> segments, const Bytes& payload) {
  const int bits = bits_of(codec);
  const std::byte* block = payload.data();
  for (const Segment& segment : segments) {
    for (size_t first = 0; first < segment.count; first += kScaleBlock) {
      float scale = 0;
      std::memcpy(&scale, block, sizeof scale);
      if (std::isnan(scale)) return false;
      block += kernels::block_bytes(bits, std::min(kScaleBlock, segment.count - first));
    }
  }
  return true;
}

Bytes dequantize(Codec codec, std::span<const Segment> segments, const Bytes& payload,
                 const Bytes& base, const BytePool& pool) {
  expect(payload.size() == quantized_size(codec, segments), "a payload has the wrong size");
  const size_t bytes = segments.back().offset + segments.back().count * sizeof(float);
  Bytes values = pool.take_rounded(bytes);
  const std::byte* in = payload.data();
  std::byte* end = values.data();
  for (const Segment& segment : segments) {
    std::fill(end, values.data() + segment.offset, std::byte{0});
    kernels::dequantize(bits_of(codec), in, place_in(base, segment), segment.count,
                        place_in(values, segment));
    in += size_of(bits_of(codec), segment);
    end = values.data() + segment.offset + segment.count * sizeof(float);
  }
  return values;
}

}  // namespace shardstep
