#include "worker/core/packer.h"

#include <cstring>

namespace shardstep {

TensorView make_host_tensor(DType dtype, uint64_t elements) {
  const auto memory = std::make_shared<std::vector<std::byte>>(elements * dtype_size(dtype));
  return {.owner = memory, .data = memory->data(), .dtype = dtype, .elements = elements};
}

std::vector<Segment> Packer::changed_segments(const IncomingChunk& incoming) const {
  std::vector<Segment> changed;
  auto unchanged = incoming.data.unchanged.begin();  // In the order of the segments.
  for (const Segment& segment : layout(incoming.data.chunk).segments) {
    if (unchanged != incoming.data.unchanged.end() && *unchanged == segment.tensor) {
      ++unchanged;
    } else {
      changed.push_back(segment);
    }
  }
  return changed;
}

bool Packer::matches(const IncomingChunk& incoming, const Segment& segment,
                     const TensorView& tensor) {
  const TensorView actual = copy_to_host(tensor, segment.first, segment.count);
  const TensorView expected = make_host_tensor(tensor.dtype, segment.count);
  write_elements(expected, 0, segment.count, flat_dtype(incoming.data.chunk, tensor),
                 incoming.payload.data() + segment.offset);
  return std::memcmp(actual.data, expected.data, segment.count * dtype_size(tensor.dtype)) == 0;
}

HostPacker::HostPacker(std::shared_ptr<const Placement> chunks)
    : Packer(std::move(chunks)), non_finite_(placement().chunks().size(), -1) {}

Bytes HostPacker::gather(uint32_t chunk, std::span<const TensorView> tensors) const {
  const auto& segments = layout(chunk).segments;
  const size_t size = layout(chunk).bytes;
  const TensorView& only = tensors[segments[0].tensor];
  const bool is_one_run = segments.size() == 1 && only;
  if (is_one_run && only.contiguous() && only.dtype == flat_dtype(chunk, only)) {
    const size_t offset = segments[0].first * dtype_size(only.dtype);
    return {only.owner, static_cast<std::byte*>(only.data) + offset, size};
  }
  Bytes payload = is_one_run ? pool_.take(size) : pool_.take_zeroed(size);
  for (const Segment& segment : segments) {
    if (const TensorView& tensor = tensors[segment.tensor]) {
      read_elements(tensor, segment.first, segment.count, flat_dtype(chunk, tensor),
                    payload.data() + segment.offset);
    }
  }
  return payload;
}

void HostPacker::pack(uint32_t chunk, uint32_t revision, std::span<const TensorView> tensors,
                      const Send& send) {
  Bytes payload = gather(chunk, tensors);
  non_finite_[chunk] = -1;
  for (const Segment& segment : layout(chunk).segments) {
    if (layout(chunk).is_buffer || non_finite_[chunk] >= 0) break;
    if (!all_finite({payload.at<float>(segment.offset), segment.count})) {
      non_finite_[chunk] = static_cast<int32_t>(segment.tensor);
    }
  }
  send({chunk, revision, std::move(payload)});
}

void HostPacker::unpack(const IncomingChunk& incoming, std::span<const TensorView> tensors) {
  for (const Segment& segment : changed_segments(incoming)) {
    const TensorView& tensor = tensors[segment.tensor];
    write_elements(tensor, segment.first, segment.count, flat_dtype(incoming.data.chunk, tensor),
                   incoming.payload.data() + segment.offset);
  }
}

TensorView HostPacker::copy_to_host(const TensorView& tensor, uint64_t first, uint64_t count) {
  TensorView copy = make_host_tensor(tensor.dtype, count);
  read_elements(tensor, first, count, tensor.dtype, copy.data);
  return copy;
}

}  // namespace shardstep
