#pragma once

#include <cstdint>
#include <optional>

#include "worker/core/tensor_view.h"

namespace shardstep {

/// What a tensor looked like at one moment, to notice edits since. torch's version count misses
/// edits through `.data` and by fused kernels, so a stamp always hashes a sample of the elements,
/// and all of them if it is thorough.
class Stamp {
 public:
  Stamp() = default;
  Stamp(const TensorView& tensor, bool thorough)
      : version_(tensor.version),
        sample_(hash_sample(tensor)),
        whole_(thorough ? std::optional(hash_all(tensor)) : std::nullopt) {}

  bool matches(const TensorView& tensor) const {
    return tensor.version == version_ && hash_sample(tensor) == sample_ &&
           (!whole_ || hash_all(tensor) == *whole_);
  }

  /// Makes later comparisons cheap.
  void relax() { whole_.reset(); }

 private:
  int64_t version_ = 0;
  uint64_t sample_ = 0;
  std::optional<uint64_t> whole_;
};

/// Loops do the same at every step, so it is enough to hash everything at the first few and then
/// now and again.
inline bool is_audited(int64_t step) { return step < 3 || step % 100 == 0; }

}  // namespace shardstep
