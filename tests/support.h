#pragma once

#include <string>
#include <vector>

#include <gmock/gmock.h>

#include "common/job/manifest.h"
#include "shardstep/error.h"

/// Expects `statement` to throw a `type` whose text has `phrase`.
#define EXPECT_ERROR(statement, type, phrase) \
  EXPECT_THAT([&] { statement; }, ::testing::ThrowsMessage<type>(::testing::HasSubstr(phrase)))

namespace shardstep {

/// A job of float32 parameters named t0, t1 and so on, on servers with the ids 1, 2 and so on.
inline JobSpec make_spec(const std::vector<int64_t>& sizes, uint32_t servers, uint32_t world_size) {
  JobSpec spec{.name = "job",
               .optimizer = OptimizerKind::Adam,
               .world_size = world_size,
               .chunk_bytes = limits::kMinChunkBytes,
               .timeout_ms = 60'000};
  for (const int64_t size : sizes) {
    spec.tensors.push_back({.name = "t" + std::to_string(spec.tensors.size()), .shape = {size}});
  }
  for (uint32_t id = 1; id <= servers; ++id) {
    spec.server_ids.push_back(id);
    spec.addresses.push_back("server:" + std::to_string(id));
  }
  return spec;
}

}  // namespace shardstep
