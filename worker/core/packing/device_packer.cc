#include "worker/core/packing/device_packer.h"

#include <algorithm>
#include <cstring>

#include <fmt/format.h>

#include "common/base/arithmetic.h"
#include "common/base/text.h"
#include "common/wire/quantize.h"

namespace shardstep {
namespace {

constexpr size_t kPinnedAlignment = 256;
/// So that copy_to_host() of a large frozen tensor is not slow beside a small trained model.
constexpr size_t kSmallestLane = size_t{1} << 20U;

ElementRun run_of(const TensorView& tensor, const Segment& segment, DType flat_dtype) {
  if (tensor.shape.size() > ElementRun::kMaxDimensions) {
    throw UsageError(fmt::format(
        "a tensor of shape {} is on a device, is not contiguous and has more than {} dimensions. "
        "Make it contiguous.",
        format_shape(tensor.shape), ElementRun::kMaxDimensions));
  }
  ElementRun run{.tensor = tensor.data,
                 .first = segment.first,
                 .count = segment.count,
                 .offset = segment.offset,
                 .width = static_cast<uint8_t>(dtype_size(flat_dtype)),
                 .dimensions = static_cast<uint8_t>(tensor.shape.size())};
  if (tensor.dtype != flat_dtype) {
    run.cast =
        tensor.dtype == DType::Float16 ? ElementRun::Cast::kFloat16 : ElementRun::Cast::kBFloat16;
  }
  std::copy(tensor.shape.begin(), tensor.shape.end(), run.shape);
  std::copy(tensor.strides.begin(), tensor.strides.end(), run.strides);
  return run;
}

}  // namespace

DevicePacker::DevicePacker(std::shared_ptr<const Placement> chunks, std::shared_ptr<Device> device)
    : ChunkPacker(std::move(chunks)),
      device_(std::move(device)),
      largest_chunk_(kSmallestLane),
      packs_(placement().chunks().size()) {
  size_t total = kPinnedAlignment;
  for (const Chunk& chunk : placement().chunks()) {
    largest_chunk_ = std::max<size_t>(largest_chunk_, chunk.bytes);
    total += round_up(chunk.bytes, kPinnedAlignment);
  }
  const Bytes pinned = device_->allocate_pinned(total + packs_.size() * sizeof(uint64_t));
  size_t offset = 0;
  for (const Chunk& chunk : placement().chunks()) {
    outgoing_.push_back(pinned.slice(offset, chunk.bytes));
    offset += round_up(chunk.bytes, kPinnedAlignment);
  }
  alarms_ = pinned.slice(total, pinned.size() - total);
  std::fill_n(alarms_.at<uint64_t>(), packs_.size(), 0);

  for (Lane& lane : push_lanes_) lane = make_lane(false);
  for (Lane& lane : pull_lanes_) lane = make_lane(true);
  read_lane_ = make_lane(true);
}

// The sender, which is destroyed first, waits for the push lanes.
DevicePacker::~DevicePacker() {
  for (const Lane& lane : pull_lanes_) {
    try {
      if (lane.last_use) device_->wait_on_host(lane.last_use, "the last weights to be installed");
    } catch (const Error&) {
      return;  // A device that has failed runs nothing more.
    }
  }
}

DevicePacker::Lane DevicePacker::make_lane(bool with_pinned) const {
  return {.stream = device_->make_stream(),
          .flat = device_->allocate(largest_chunk_),
          .pinned = with_pinned ? device_->allocate_pinned(largest_chunk_) : Bytes()};
}

void DevicePacker::follow(const Lane& lane, const std::set<Device::Stream>& streams,
                          const char* purpose) {
  for (Device::Stream stream : streams) {
    device_->wait(lane.stream.get(), device_->record(stream), purpose);
  }
}

void DevicePacker::quantize_gradients(const JobSpec& spec) {
  for (Lane& lane : push_lanes_) lane.quantized = device_->allocate(largest_chunk_);
  for (uint32_t chunk = 0; chunk < outgoing_.size(); ++chunk) {
    const Chunk& whole = layout(chunk);
    const bool is_trained = spec.tensors[whole.segments[0].tensor].kind == TensorKind::Parameter;
    if (!is_trained || quantized_size(Codec::Int8, whole.segments) > whole.bytes) continue;
    feedback_.add(chunk, device_->allocate(whole.bytes), device_->allocate(whole.bytes));
  }
}

size_t DevicePacker::quantize(const Lane& lane, uint32_t chunk, uint32_t revision) {
  std::vector<QuantizeRun> runs;
  uint32_t size = 0;
  for (const Segment& segment : layout(chunk).segments) {
    runs.push_back({segment.count, segment.offset, size});
    size += quantized_size(Codec::Int8, {&segment, 1});
  }
  const auto [owed, lost] = feedback_.for_push(chunk, revision);
  device_->quantize(lane.stream.get(), runs,
                    {lane.flat.data(), owed.data(), lost.data(), lane.quantized.data()});
  return size;
}

// The program's stream never waits for this. If it changes a tensor before the kernel has read it,
// the push is void anyway: the change either gives the chunk a new revision or is refused.
void DevicePacker::queue_chunk(uint32_t chunk, uint32_t revision,
                               std::span<const TensorView> tensors, const Send& send,
                               bool quantizes) {
  std::vector<ElementRun> runs;
  std::vector<std::shared_ptr<void>> held;
  std::set<Device::Stream> streams;
  const uint64_t count = ++packs_[chunk];
  uint32_t end = 0;
  for (const Segment& segment : layout(chunk).segments) {
    const TensorView& tensor = tensors[segment.tensor];
    // The gap before an aligned segment would otherwise hold what the lane packed last.
    if (segment.offset > end)
      runs.push_back({.count = segment.offset - end, .offset = end, .width = 1});
    runs.push_back(run_of(tensor, segment, flat_dtype(chunk, tensor)));
    end = segment.offset + segment.count * runs.back().width;
    if (!layout(chunk).is_buffer) runs.back().alarm = count << 32U | segment.tensor;
    if (!tensor) continue;
    held.push_back(tensor.owner);
    streams.insert(tensor.stream);
  }
  // A chunk always takes the same lane, so that a later revision lands after an earlier one.
  const Lane& lane = push_lanes_[chunk % push_lanes_.size()];
  follow(lane, streams, "a tensor to be computed before it is packed");
  device_->pack(lane.stream.get(), runs, lane.flat.data(), alarms_.at<uint64_t>() + chunk);
  const Bytes payload =
      quantizes ? outgoing_[chunk].slice(0, quantize(lane, chunk, revision)) : outgoing_[chunk];
  device_->copy(lane.stream.get(), payload.data(), (quantizes ? lane.quantized : lane.flat).data(),
                payload.size());
  sender_.post(
      [this, send,
       outgoing =
           OutgoingChunk{
               .chunk = chunk, .revision = revision, .payload = payload, .is_quantized = quantizes},
       held = std::move(held), copied = device_->record(lane.stream.get())] {
        device_->wait_on_host(copied, "a chunk to reach the host before it is sent");
        send(outgoing);
      });
}

int32_t DevicePacker::non_finite(uint32_t chunk) const {
  const uint64_t alarm = alarms_.at<uint64_t>()[chunk];
  return alarm >> 32U == packs_[chunk] ? static_cast<int32_t>(alarm & UINT32_MAX) : -1;
}

void DevicePacker::unpack(const IncomingChunk& incoming, std::span<const TensorView> tensors) {
  std::vector<ElementRun> runs;
  std::set<Device::Stream> streams;
  for (const Segment& segment : changed_segments(incoming)) {
    const TensorView& tensor = tensors[segment.tensor];
    runs.push_back(run_of(tensor, segment, flat_dtype(incoming.data.chunk, tensor)));
    streams.insert(tensor.stream);
  }
  Lane& lane = pull_lanes_[pulls_++ % pull_lanes_.size()];
  if (lane.last_use) device_->wait_on_host(lane.last_use, "pinned memory to be free for a chunk");
  // ZeroMQ chooses where a message lands, and that memory is not pinned.
  std::memcpy(lane.pinned.data(), incoming.payload.data(), incoming.payload.size());
  device_->copy(lane.stream.get(), lane.flat.data(), lane.pinned.data(), incoming.payload.size());
  follow(lane, streams, "the program to finish with a tensor before it is overwritten");
  // A chunk comes twice if the servers have guessed wrong, and then perhaps on another lane.
  const Lane*& earlier = lane_of_chunk_[incoming.data.chunk];
  if (earlier != nullptr && earlier != &lane)
    device_->wait(lane.stream.get(), earlier->last_use, "a chunk before it is replaced");
  earlier = &lane;
  device_->unpack(lane.stream.get(), runs, lane.flat.data());
  lane.last_use = device_->record(lane.stream.get());
  unpacked_for_.merge(streams);
}

void DevicePacker::finish_unpacking() {
  lane_of_chunk_.clear();
  for (Device::Stream stream : std::exchange(unpacked_for_, {})) {
    for (const Lane& lane : pull_lanes_) {
      if (lane.last_use) device_->wait(stream, lane.last_use, "new values before they are used");
    }
  }
}

TensorView DevicePacker::copy_to_host(const TensorView& tensor, uint64_t first, uint64_t count) {
  TensorView copy = make_host_tensor(tensor.dtype, count);
  const Lane& lane = read_lane_;
  const size_t width = dtype_size(tensor.dtype);
  follow(lane, {tensor.stream}, "a tensor to be computed before it is read");
  for (uint64_t done = 0; done < count;) {
    const auto piece = static_cast<uint32_t>(std::min(count - done, largest_chunk_ / width));
    const ElementRun run = run_of(tensor, {.first = first + done, .count = piece}, tensor.dtype);
    device_->pack(lane.stream.get(), {&run, 1}, lane.flat.data(), nullptr);
    device_->copy(lane.stream.get(), lane.pinned.data(), lane.flat.data(), piece * width);
    device_->wait_on_host(device_->record(lane.stream.get()), "a tensor to reach the host");
    std::memcpy(static_cast<std::byte*>(copy.data) + done * width, lane.pinned.data(),
                piece * width);
    done += piece;
  }
  return copy;
}

}  // namespace shardstep
