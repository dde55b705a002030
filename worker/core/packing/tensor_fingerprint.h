#pragma once

#include <cstdint>
#include <optional>

#include "worker/core/packing/chunk_packer.h"

namespace shardstep {

/// What a tensor looked like at one moment, to notice edits since. torch's version count misses
/// edits through `.data` and by fused kernels. So a thorough fingerprint hashes every element, and
/// any fingerprint hashes a sample, except on a device, where even that would stall the stream.
class TensorFingerprint {
 public:
  TensorFingerprint() = default;
  /// Loops do the same at every step, so it is enough to be thorough before the first few and then
  /// now and again.
  static bool is_thorough(int64_t step) { return step < 3 || step % 100 == 0; }

  /// Each step samples other elements.
  TensorFingerprint(ChunkPacker& packer, const TensorView& tensor, std::optional<int64_t> step)
      : version_(tensor.version), salt_(step.value_or(0)), sample_(sample(packer, tensor)) {
    if (step && is_thorough(*step)) whole_ = hash_all(packer.whole_on_host(tensor));
  }

  bool matches(ChunkPacker& packer, const TensorView& tensor) const {
    return tensor.version == version_ && has_same_values(packer, tensor);
  }
  bool has_same_values(ChunkPacker& packer, const TensorView& tensor) const {
    return sample(packer, tensor) == sample_ &&
           (!whole_ || hash_all(packer.whole_on_host(tensor)) == *whole_);
  }

  /// Makes later comparisons cheap.
  void relax() { whole_.reset(); }

 private:
  uint64_t sample(const ChunkPacker& packer, const TensorView& tensor) const {
    return packer.is_host() ? hash_sample(tensor, salt_) : 0;
  }

  int64_t version_ = 0;
  uint64_t salt_ = 0;
  uint64_t sample_ = 0;
  std::optional<uint64_t> whole_;
};

}  // namespace shardstep
