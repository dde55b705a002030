#include "server/coordinator/decision_broadcaster.h"

#include <cmath>

#include "server/protocol/decision.h"

namespace shardstep {

void DecisionBroadcaster::announce(msg::Decision decision) {
  round_ = decision.round;
  squares_ = {};
  norms_due_.clear();
  max_norm_ = decision.max_norm;
  auto split = split_by_shard(std::exchange(decision.contributions, {}), context_.placement,
                              context_.shard_count());
  for (uint32_t shard = 0; shard < context_.shard_count(); ++shard) {
    msg::Decision own = decision;
    own.contributions = std::move(split[shard]);
    context_.tell(context_.shards, shard, std::move(own));
    decision.resized_buffers.clear();
    decision.metrics.clear();
    if (decision.max_norm >= 0) norms_due_.insert(shard);
  }
}

void DecisionBroadcaster::on_shard_message(uint32_t shard, Message& message) {
  const auto* norm = message.as<msg::PartialNorm>();
  expect(norm != nullptr, "a shard sent a message that is not for a coordinator");
  if (norm->round != round_ || norms_due_.erase(shard) == 0) return;
  squares_.add(ExactSum(norm->digits));
  if (!norms_due_.empty()) return;
  const double total = std::sqrt(squares_.value());
  context_.step_time.on_clip(total > max_norm_);
  context_.tell_all(context_.shards, msg::Norm{.round = round_, .value = total});
}

}  // namespace shardstep
