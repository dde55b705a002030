#pragma once

#include <memory>
#include <span>

#include "common/placement.h"
#include "worker/core/client.h"
#include "worker/core/tensor_view.h"

namespace shardstep {

/// Moves bytes between a worker's tensors and chunks. `tensors` always has one view, possibly
/// null, for each tensor of the manifest.
class Packer {
 public:
  explicit Packer(std::shared_ptr<const Placement> placement) : placement_(std::move(placement)) {}

  const Placement& placement() const { return *placement_; }

  /// Null tensors become zeros. A chunk that is one contiguous run of a tensor in the wire's
  /// dtype is not copied: the result is the tensor's own memory.
  Bytes pack(uint32_t chunk, std::span<const TensorView> tensors) const;

  /// A tensor whose part of `payload` is not finite, or -1.
  int32_t find_non_finite(uint32_t chunk, const Bytes& payload) const;

  /// Calls `visit(segment)` for each tensor that `incoming` has new values for.
  template <typename Visit>
  void for_each_changed(const IncomingChunk& incoming, Visit visit) const {
    auto unchanged = incoming.data.unchanged.begin();  // In the order of the segments.
    for (const Segment& segment : placement_->chunks()[incoming.data.chunk].segments) {
      if (unchanged != incoming.data.unchanged.end() && *unchanged == segment.tensor) {
        ++unchanged;
      } else {
        visit(segment);
      }
    }
  }

  void unpack(const IncomingChunk& incoming, const Segment& segment, const TensorView& to) const;

  /// Whether unpack() would change nothing.
  bool matches(const IncomingChunk& incoming, const Segment& segment,
               const TensorView& tensor) const;

 private:
  std::shared_ptr<const Placement> placement_;
  BytePool pool_;
};

}  // namespace shardstep
