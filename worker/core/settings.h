#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "common/address.h"
#include "shardstep/options.h"

namespace shardstep {

/// Options with every gap filled from the environment, and checked.
struct Settings {
  /// Throws UsageError, naming the argument or variable at fault.
  explicit Settings(const Options& options);

  std::vector<Address> servers;
  std::string job;
  uint32_t rank = 0;
  uint32_t world_size = 1;
  uint32_t timeout_ms = 0;
  uint32_t chunk_bytes = 0;
};

}  // namespace shardstep
