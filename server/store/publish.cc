#include "server/store/publish.h"

#include "common/job/host_group.h"
#include "server/protocol/decision.h"
#include "server/store/weight_store.h"

namespace shardstep {

void publish(const ShardContext& context, const ChunkTask& task, bool has_base,
             std::optional<uint32_t> only) {
  const msg::Decision& decision = task.plan->decision;
  msg::Data data{.round = decision.round,
                 .chunk = task.chunk,
                 .unchanged = task.unchanged,
                 .is_for_host = task.steps() && !decision.host_sizes.empty()};
  const auto tell = [&](uint32_t seat, const Bytes& payload) {
    if (only.value_or(seat) == seat) context.tell(seat, data, payload);
  };
  if (task.kind == ChunkTask::Kind::kAverage) {
    for (const msg::Contribution& contribution : of_slots(decision))
      tell(contribution.slot, task.average);
    return;
  }
  if (decision.operation == Operation::SetState) return;
  if (const auto host = task.layout().host_seat) return tell(*host, task.values.weights);

  const Bytes weights = weights_to_send(context.layout, task.values, has_base, data);
  if (data.is_for_host) {
    for (const HostGroup& host : host_groups(decision.host_sizes, context.spec.world_size))
      tell(host.carrier(task.layout().turn), weights);
    return;
  }
  for (uint32_t slot = 0; slot < context.spec.world_size; ++slot) {
    const bool has_it = task.kind == ChunkTask::Kind::kAdopt && !task.narrows &&
                        slot == decision.contributions.front().slot;
    if (!has_it) tell(slot, weights);
  }
}

}  // namespace shardstep
