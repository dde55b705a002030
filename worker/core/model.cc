#include "worker/core/model.h"

#include <fmt/format.h>

#include "common/text.h"

namespace shardstep {

UsageError unsupported_dtype(const std::string& name, const std::string& dtype) {
  return UsageError(
      fmt::format("{} is {}, which Shardstep does not support. Use float32, bfloat16 "
                  "or float16 for parameters.",
                  quote(name), dtype));
}

UsageError unsupported_device(const std::string& name, const std::string& device) {
  return UsageError(
      fmt::format("{} is on {}, and Shardstep trains on the CPU or on CUDA. Move the model there.",
                  quote(name), device));
}

UsageError unsupported_sparse(const std::string& name) {
  return UsageError(fmt::format(
      "{} or its gradient is sparse, which this release does not support. Use sparse=False.",
      quote(name)));
}

UsageError listed_twice(const std::string& name) {
  return UsageError(fmt::format(
      "the optimizer lists {} twice, and would step it twice. List a tied parameter once.",
      quote(name)));
}

UsageError buffers_changed() {
  return UsageError(
      "the model has gained or lost a buffer since the optimizer was made. Register every buffer "
      "first, or turn broadcast_buffers off.");
}

}  // namespace shardstep
