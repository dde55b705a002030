#include "server/store/slot_folder.h"

#include <algorithm>

#include "server/protocol/decision.h"

namespace shardstep {

void SlotFolder::add(msg::Fold fold) {
  for (const msg::Contribution& contribution : fold.contributions)
    expect(contribution.slot == next_slot_++, "slots are folded out of order");
  const ShardLayout& layout = context_.layout;
  const auto plan = std::make_shared<RoundPlan>(RoundPlan{layout.placement, layout.pool});
  plan->decision.contributions = std::move(fold.contributions);
  plan->decision.slot_scale = slot_scale_of(context_.spec);
  for (uint32_t index = 0; index < sums_.size(); ++index) {
    if (layout.chunk(index).is_buffer) continue;
    ChunkTask task{
        .kind = ChunkTask::Kind::kFold, .chunk = layout.chunk_ids()[index], .plan = plan};
    for (const msg::Contribution& contribution : plan->decision.contributions)
      task.inputs.push_back(staging_.take_for_good(index, contribution));
    if (std::all_of(task.inputs.begin(), task.inputs.end(), std::mem_fn(&Bytes::empty))) continue;
    sums_[index].waiting.push_back(std::move(task));
    if (!is_busy(index)) start_next(sums_[index]);
  }
}

void SlotFolder::start_next(Sum& sum) {
  sum.is_busy = !sum.waiting.empty();
  if (!sum.is_busy) return;
  sum.waiting.front().folded = std::exchange(sum.value, {});
  context_.run(std::move(sum.waiting.front()));
  sum.waiting.pop_front();
}

void SlotFolder::on_task_done(ChunkTask task) {
  Sum& sum = sums_[task.layout().index_in_shard];
  sum.value = std::move(task.average);
  start_next(sum);
}

void SlotFolder::clear() {
  for (Sum& sum : sums_) sum.value = {};
  next_slot_ = 0;
}

}  // namespace shardstep
