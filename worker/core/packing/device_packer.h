#pragma once

#include <array>
#include <map>
#include <memory>
#include <set>
#include <vector>

#include "worker/core/device/device.h"
#include "worker/core/net/error_feedback.h"
#include "worker/core/packing/chunk_packer.h"
#include "worker/core/packing/serial_executor.h"

namespace shardstep {

/// The ChunkPacker for tensors on a Device. It copies through pinned memory on streams of its own,
/// and allocates all that it needs at the start: a pinned float32 copy of the model, and a few
/// chunks. To quantise gradients it takes two more copies of what is trained, on the device.
///
/// pack() only queues work, so backward goes on while its gradients leave. Nothing waits for the
/// whole device, and tensors are held until the work that reads them has run.
class DevicePacker final : public ChunkPacker {
 public:
  DevicePacker(std::shared_ptr<const Placement> chunks, std::shared_ptr<Device> device);
  ~DevicePacker() override;

  void pack(uint32_t chunk, uint32_t revision, std::span<const TensorView> tensors,
            const Send& send) override {
    queue_chunk(chunk, revision, tensors, send, false);
  }
  void pack_gradient(uint32_t chunk, uint32_t revision, std::span<const TensorView> tensors,
                     const Send& send) override {
    queue_chunk(chunk, revision, tensors, send, feedback_.has(chunk));
  }
  void quantize_gradients(const JobSpec& spec) override;
  void end_round(std::span<const uint32_t> applied) override { feedback_.end_round(applied); }
  void flush() override { sender_.drain(); }
  int32_t non_finite(uint32_t chunk) const override;
  void unpack(const IncomingChunk& incoming, std::span<const TensorView> tensors) override;
  void finish_unpacking() override;
  bool is_host() const override { return false; }
  TensorView copy_to_host(const TensorView& tensor, uint64_t first, uint64_t count) override;

 private:
  /// A side stream, with room for one chunk on the device. While one lane's kernel runs, another's
  /// copy can.
  struct Lane {
    std::shared_ptr<void> stream;
    Bytes flat;
    /// For the push lanes, if they quantise.
    Bytes quantized;
    /// For all but the push lanes: room for a chunk on the host, and the last work that used it.
    Bytes pinned;
    Device::Event last_use;
  };

  Lane make_lane(bool with_pinned) const;
  void queue_chunk(uint32_t chunk, uint32_t revision, std::span<const TensorView> tensors,
                   const Send& send, bool quantizes);
  /// From the lane's `flat` into its `quantized`. Returns the size of that.
  size_t quantize(const Lane& lane, uint32_t chunk, uint32_t revision);
  void follow(const Lane& lane, const std::set<Device::Stream>& streams, const char* purpose);

  std::shared_ptr<Device> device_;
  size_t largest_chunk_;
  std::array<Lane, 2> push_lanes_;
  std::array<Lane, 4> pull_lanes_;
  Lane read_lane_;
  size_t pulls_ = 0;
  /// The program's streams that have yet to be told to wait for the pull lanes.
  std::set<Device::Stream> unpacked_for_;
  /// Since the last finish_unpacking().
  std::map<uint32_t, const Lane*> lane_of_chunk_;

  /// Per chunk: its place in pinned memory.
  std::vector<Bytes> outgoing_;
  /// Per chunk, in pinned memory: the count of the pack that raised an alarm, over the tensor's
  /// number. An old alarm is told by its count, so none ever has to be reset.
  Bytes alarms_;
  std::vector<uint32_t> packs_;
  ErrorFeedback feedback_;
  /// Waits for each chunk's copy, and sends it.
  SerialExecutor sender_;
};

}  // namespace shardstep
