#pragma once

#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "common/job/placement.h"
#include "worker/core/net/client.h"
#include "worker/core/settings/settings.h"
#include "worker/core/tensor/tensor_view.h"

namespace shardstep {

/// Moves bytes between a worker's tensors and chunks. A `tensors` argument has one view, possibly
/// null, for each tensor of the manifest. One thread at a time may call it.
class ChunkPacker {
 public:
  using Send = std::function<void(OutgoingChunk)>;

  explicit ChunkPacker(std::shared_ptr<const Placement> placement)
      : placement_(std::move(placement)) {}
  virtual ~ChunkPacker() = default;

  const Placement& placement() const { return *placement_; }

  /// Packs a chunk, with zeros for null tensors and in gaps, and calls `send`: at once, or later
  /// and on another thread, but in order. The payload is only good until the chunk is packed again,
  /// or its tensors change.
  virtual void pack(uint32_t chunk, uint32_t revision, std::span<const TensorView> tensors,
                    const Send& send) = 0;
  /// As pack(). After quantize_gradients() the payload may be in int8, with error feedback.
  virtual void pack_gradient(uint32_t chunk, uint32_t revision, std::span<const TensorView> tensors,
                             const Send& send) {
    pack(chunk, revision, tensors, send);
  }
  /// Only a packer on a device heeds these two. The second is as in ErrorFeedback.
  virtual void quantize_gradients(const JobSpec& /*spec*/) {}
  virtual void end_round(std::span<const uint32_t> /*applied*/) {}
  /// Gives a block to pack a chunk into, or an empty one if it has no wish.
  using Room = std::function<Bytes(const Chunk&)>;
  /// Only a packer on the host heeds it.
  virtual void set_room(const Room& /*room*/) {}
  /// Returns once every pack() has sent, and has let go of its tensors.
  virtual void flush() {}
  /// After flush(): a parameter whose part of the chunk's last pack() was not finite, or -1.
  virtual int32_t non_finite(uint32_t chunk) const = 0;

  /// Writes the changed segments of `incoming`. It may only be under way until finish_unpacking().
  virtual void unpack(const IncomingChunk& incoming, std::span<const TensorView> tensors) = 0;
  /// What the program does with the tensors after this sees their new values.
  virtual void finish_unpacking() {}

  /// Whether whole_on_host() is free. Otherwise it copies, and waits for the tensor's stream.
  virtual bool is_host() const = 0;
  /// Some of a tensor's elements, as a flat tensor of the same dtype on the host.
  virtual TensorView copy_to_host(const TensorView& tensor, uint64_t first, uint64_t count) = 0;
  TensorView whole_on_host(const TensorView& tensor) {
    return is_host() ? tensor : copy_to_host(tensor, 0, tensor.elements);
  }

  /// The segments that `incoming` has new values for.
  std::vector<Segment> changed_segments(const IncomingChunk& incoming) const;
  /// Whether unpacking this segment into `tensor` would change nothing.
  bool matches(const IncomingChunk& incoming, const Segment& segment, const TensorView& tensor);

 protected:
  const Chunk& layout(uint32_t chunk) const { return placement_->chunks()[chunk]; }
  /// The dtype of a tensor's elements inside a chunk.
  DType flat_dtype(uint32_t chunk, const TensorView& tensor) const {
    return layout(chunk).is_buffer ? tensor.dtype : DType::Float32;
  }

 private:
  std::shared_ptr<const Placement> placement_;
};

/// For tensors in host memory. It does everything at once, on the calling thread. A chunk that is
/// one contiguous run of a tensor in the wire's dtype is not copied unless it is given Room: its
/// payload is that memory.
class HostPacker final : public ChunkPacker {
 public:
  explicit HostPacker(std::shared_ptr<const Placement> chunks);

  void pack(uint32_t chunk, uint32_t revision, std::span<const TensorView> tensors,
            const Send& send) override;
  void set_room(const Room& room) override { room_ = room; }
  int32_t non_finite(uint32_t chunk) const override { return non_finite_[chunk]; }
  void unpack(const IncomingChunk& incoming, std::span<const TensorView> tensors) override;
  bool is_host() const override { return true; }
  TensorView copy_to_host(const TensorView& tensor, uint64_t first, uint64_t count) override;

 private:
  BytePool pool_;
  Room room_;
  std::vector<int32_t> non_finite_;
};

/// A flat tensor in new host memory.
TensorView make_host_tensor(DType dtype, uint64_t elements);

/// As TensorView::device, for a model with these values.
int device_of(const std::vector<TensorView>& values);

std::unique_ptr<ChunkPacker> make_packer(const Settings& settings, int device,
                                         const std::shared_ptr<const Placement>& placement);

}  // namespace shardstep
