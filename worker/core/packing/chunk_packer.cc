#include "worker/core/packing/chunk_packer.h"

#include <algorithm>
#include <cstring>
#include <mutex>

#include "worker/core/device/test_device.h"
#include "worker/core/net/network.h"
#include "worker/core/packing/device_packer.h"
#include "worker/core/tensor/bulk_copy.h"

namespace shardstep {

TensorView make_host_tensor(DType dtype, uint64_t elements) {
  const auto memory = std::make_shared<std::vector<std::byte>>(elements * dtype_size(dtype));
  return {.owner = memory, .data = memory->data(), .dtype = dtype, .elements = elements};
}

std::vector<Segment> ChunkPacker::changed_segments(const IncomingChunk& incoming) const {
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

bool ChunkPacker::matches(const IncomingChunk& incoming, const Segment& segment,
                          const TensorView& tensor) {
  const TensorView actual = copy_to_host(tensor, segment.first, segment.count);
  const TensorView expected = make_host_tensor(tensor.dtype, segment.count);
  write_elements(expected, 0, segment.count, flat_dtype(incoming.data.chunk, tensor),
                 incoming.payload.data() + segment.offset);
  return std::memcmp(actual.data, expected.data, segment.count * dtype_size(tensor.dtype)) == 0;
}

HostPacker::HostPacker(std::shared_ptr<const Placement> chunks)
    : ChunkPacker(std::move(chunks)), non_finite_(placement().chunks().size(), -1) {}

void HostPacker::pack(uint32_t chunk, uint32_t revision, std::span<const TensorView> tensors,
                      const Send& send) {
  const Chunk& whole = layout(chunk);
  const TensorView& first = tensors[whole.segments[0].tensor];
  const bool is_one_run = whole.segments.size() == 1 && first;
  const auto is_flat = [&](const TensorView& t) {
    return t.contiguous() && t.dtype == flat_dtype(chunk, t);
  };
  Bytes payload = room_ ? room_(whole) : Bytes();
  const bool stays = payload.empty() && is_one_run && is_flat(first);
  if (stays) {
    const size_t offset = whole.segments[0].first * dtype_size(first.dtype);
    payload = {first.owner, static_cast<std::byte*>(first.data) + offset, whole.bytes};
  } else if (payload.empty()) {
    payload = pool_.take(whole.bytes);
  }
  if (!is_one_run) std::fill_n(payload.data(), payload.size(), std::byte{0});

  non_finite_[chunk] = -1;
  for (const Segment& segment : whole.segments) {
    const TensorView& tensor = tensors[segment.tensor];
    if (!tensor) continue;
    const std::span values(payload.at<float>(segment.offset), segment.count);
    bool is_finite = true;
    if (!stays && !whole.is_buffer && is_flat(tensor)) {
      is_finite = copy_checking(static_cast<const float*>(tensor.data) + segment.first, values);
    } else {
      if (!stays)
        read_elements(tensor, segment.first, segment.count, flat_dtype(chunk, tensor),
                      values.data());
      is_finite = whole.is_buffer || all_finite(values);
    }
    if (!is_finite && non_finite_[chunk] < 0)
      non_finite_[chunk] = static_cast<int32_t>(segment.tensor);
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

std::unique_ptr<ChunkPacker> make_packer(const Settings& settings, int device,
                                         const std::shared_ptr<const Placement>& placement) {
  if (device >= 0) return std::make_unique<DevicePacker>(placement, open_cuda_device(device));
  if (!settings.test_device_seed) return std::make_unique<HostPacker>(placement);
  static std::once_flag warned;
  std::call_once(
      warned, say,
      "SHARDSTEP_TEST_DEVICE is set, so tensors take a slow path that is only for tests.");
  return std::make_unique<DevicePacker>(
      placement, std::make_shared<TestDevice>(*settings.test_device_seed + settings.rank));
}

int device_of(const std::vector<TensorView>& values) {
  return values.empty() ? -1 : values.front().device;
}

}  // namespace shardstep
