#include "worker/core/bulk_copy.h"

#include <cstring>

#include "worker/core/tensor_view.h"

namespace shardstep {

bool copy_checking(const float* from, std::span<float> to) {
  std::memcpy(to.data(), from, to.size_bytes());
  return all_finite(to);
}

}  // namespace shardstep
