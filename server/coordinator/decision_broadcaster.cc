#include "server/coordinator/decision_broadcaster.h"

#include <cmath>

#include "server/protocol/decision.h"

namespace shardstep {

void DecisionBroadcaster::announce(const msg::Decision& decision) {
  round_ = decision.round;
  squares_ = {};
  norms_due_.clear();
  for (uint32_t shard = 0; shard < context_.shard_count(); ++shard) {
    context_.tell(context_.shards, shard, narrow_to_shard(decision, context_.placement, shard));
    if (decision.max_norm >= 0) norms_due_.insert(shard);
  }
}

void DecisionBroadcaster::on_shard_message(uint32_t shard, Message& message) {
  const auto* norm = message.as<msg::PartialNorm>();
  expect(norm != nullptr, "a shard sent a message that is not for a coordinator");
  if (norm->round != round_ || norms_due_.erase(shard) == 0) return;
  squares_.add(ExactSum(norm->digits));
  if (!norms_due_.empty()) return;
  context_.tell_all(context_.shards,
                    msg::Norm{.round = round_, .value = std::sqrt(squares_.value())});
}

}  // namespace shardstep
