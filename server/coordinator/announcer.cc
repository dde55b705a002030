#include "server/coordinator/announcer.h"

#include <cmath>

#include "server/protocol/decision.h"

namespace shardstep {

void Announcer::announce(const msg::Decision& decision) {
  round_ = decision.round;
  squares_ = {};
  norms_due_.clear();
  for (uint32_t shard = 0; shard < crew_.shard_count(); ++shard) {
    crew_.tell(crew_.shards, shard, narrow_to_shard(decision, crew_.placement, shard));
    if (decision.max_norm >= 0) norms_due_.insert(shard);
  }
}

void Announcer::on_shard_message(uint32_t shard, Message& message) {
  const auto* norm = message.as<msg::PartialNorm>();
  expect(norm != nullptr, "a shard sent a message that is not for a coordinator");
  if (norm->round != round_ || norms_due_.erase(shard) == 0) return;
  squares_.add(ExactSum(norm->digits));
  if (!norms_due_.empty()) return;
  crew_.tell_all(crew_.shards, msg::Norm{.round = round_, .value = std::sqrt(squares_.value())});
}

}  // namespace shardstep
