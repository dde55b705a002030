#include "worker/core/packer.h"

#include <vector>

namespace shardstep {
namespace {

DType flat_dtype(const Chunk& chunk, const TensorView& tensor) {
  return chunk.is_buffer ? tensor.dtype : DType::Float32;
}

}  // namespace

Bytes Packer::pack(uint32_t chunk, std::span<const TensorView> tensors) const {
  const Chunk& layout = placement_->chunks()[chunk];
  const TensorView& only = tensors[layout.segments[0].tensor];
  const bool is_one_run = layout.segments.size() == 1 && only;
  if (is_one_run && only.contiguous() && only.dtype == flat_dtype(layout, only)) {
    const size_t offset = layout.segments[0].first * dtype_size(only.dtype);
    return {only.owner, static_cast<std::byte*>(only.data) + offset, layout.bytes};
  }
  Bytes payload = is_one_run ? pool_.take(layout.bytes) : pool_.take_zeroed(layout.bytes);
  for (const Segment& segment : layout.segments) {
    if (const TensorView& tensor = tensors[segment.tensor]) {
      read_elements(tensor, segment.first, segment.count, flat_dtype(layout, tensor),
                    payload.data() + segment.offset);
    }
  }
  return payload;
}

int32_t Packer::find_non_finite(uint32_t chunk, const Bytes& payload) const {
  for (const Segment& segment : placement_->chunks()[chunk].segments) {
    if (!all_finite({payload.at<float>(segment.offset), segment.count})) {
      return static_cast<int32_t>(segment.tensor);
    }
  }
  return -1;
}

void Packer::unpack(const IncomingChunk& incoming, const Segment& segment,
                    const TensorView& to) const {
  write_elements(to, segment.first, segment.count,
                 flat_dtype(placement_->chunks()[incoming.data.chunk], to),
                 incoming.payload.data() + segment.offset);
}

bool Packer::matches(const IncomingChunk& incoming, const Segment& segment,
                     const TensorView& tensor) const {
  std::vector<std::byte> actual(segment.count * dtype_size(tensor.dtype));
  read_elements(tensor, segment.first, segment.count, tensor.dtype, actual.data());
  std::vector<std::byte> expected(actual.size());
  unpack(incoming, {.count = segment.count, .offset = segment.offset},
         {.data = expected.data(), .dtype = tensor.dtype});
  return actual == expected;
}

}  // namespace shardstep
