#pragma once

#include <map>
#include <vector>

#include "server/coordinator/coordinator_context.h"
#include "server/coordinator/restore_coordinator.h"

namespace shardstep {

/// Learns which ranks share a host, and chooses whether the hosts sum.
class HostSurvey {
 public:
  void add(const msg::Attach& request);

  /// Progress::host_sizes for the run. It warns if that changes the order of a stored job's sums.
  std::vector<uint32_t> choose(const CoordinatorContext& context,
                               const RestoredJob& restored) const;

 private:
  /// Empty unless every rank can take part, and some share a host.
  std::vector<uint32_t> sizes() const;

  /// By rank.
  std::map<uint32_t, uint64_t> hosts_;
  bool is_insisted_on_ = false;
};

}  // namespace shardstep
