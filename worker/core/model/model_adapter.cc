#include "worker/core/model/model_adapter.h"

#include <fmt/format.h>

#include "common/base/text.h"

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
  return UsageError(
      fmt::format("{} or its gradient is sparse. That works only for the weight of an Embedding or "
                  "EmbeddingBag "
                  "with sparse=True that the optimizer trains from the start.",
                  quote(name)));
}

UsageError dense_gradient(const std::string& name) {
  return UsageError(fmt::format(
      "{} belongs to an embedding with sparse=True, and its gradient is dense, so something else "
      "uses it too. Use sparse=False.",
      quote(name)));
}

UsageError unsupported_embedding_option(const std::string& name, const std::string& option) {
  return UsageError(
      fmt::format("{} has the option {}, which sparse updates on the servers cannot honour.",
                  quote(name), option));
}

UsageError bad_ids(const std::string& table, const std::string& dtype) {
  return UsageError(fmt::format("the ids for table {} are {}, and they must be int64 or int32.",
                                quote(table), dtype));
}

UsageError unbound_table(const std::string& table) {
  return UsageError(fmt::format(
      "table {} lives on the servers, so it works only while it is part of the model of an open "
      "DistributedOptimizer. After close(), read it with `shardstep-ckpt export`.",
      quote(table)));
}

UsageError table_in_use(const std::string& table) {
  return UsageError(
      fmt::format("table {} already belongs to another DistributedOptimizer.", quote(table)));
}

UsageError listed_twice(const std::string& name) {
  return UsageError(fmt::format(
      "the optimizer lists {} twice, and would step it twice. List a tied parameter once.",
      quote(name)));
}

UsageError buffers_changed() {
  return UsageError(
      "the model has gained, lost or resized a buffer since the optimizer was made. Run one "
      "forward pass first, or turn broadcast_buffers off.");
}

}  // namespace shardstep
