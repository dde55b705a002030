#pragma once

#include <set>

#include "server/coordinator/coordinator_context.h"
#include "server/optim/exact_sum.h"

namespace shardstep {

/// Tells the shards each decision, and adds up the global norm for one that clips.
class DecisionBroadcaster {
 public:
  explicit DecisionBroadcaster(CoordinatorContext& context) : context_(context) {}

  void announce(msg::Decision decision);
  /// Throws ProtocolError unless it is a PartialNorm.
  void on_shard_message(uint32_t shard, Message& message);

 private:
  CoordinatorContext& context_;
  uint64_t round_ = 0;
  std::set<uint32_t> norms_due_;
  double max_norm_ = -1;
  ExactSum squares_;
};

}  // namespace shardstep
