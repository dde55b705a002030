#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "common/base/expect.h"

namespace shardstep {

/// The consecutive ranks that share a host, and sum their gradients before they send them.
struct HostGroup {
  uint32_t index = 0;
  uint32_t first = 0;
  uint32_t size = 0;

  uint32_t end() const { return first + size; }
  bool has(uint32_t rank) const { return rank >= first && rank < end(); }
  /// The ranks take turns to carry a sum over the link, and its answer back.
  uint32_t carrier(uint64_t turn) const { return first + static_cast<uint32_t>(turn % size); }
};

/// None for no `sizes`. Throws ProtocolError unless they add up to `world_size`.
inline std::vector<HostGroup> host_groups(std::span<const uint32_t> sizes, uint32_t world_size) {
  std::vector<HostGroup> hosts;
  uint32_t first = 0;
  for (const uint32_t size : sizes) {
    expect(size > 0 && size <= world_size - first, "the hosts do not fit the job");
    hosts.push_back({static_cast<uint32_t>(hosts.size()), first, size});
    first += size;
  }
  expect(hosts.empty() || first == world_size, "the hosts do not fit the job");
  return hosts;
}

}  // namespace shardstep
