// The part of WorkerCore that runs an elastic job's loop.

#include <fmt/format.h>

#include "worker/core/modes/elastic_step_mode.h"
#include "worker/core/worker_core.h"

namespace shardstep {

ElasticStepMode& WorkerCore::elastic() {
  if (auto* step_mode = dynamic_cast<ElasticStepMode*>(step_mode_.get())) return *step_mode;
  throw UsageError(
      fmt::format("slots() and loader() are for elastic jobs, and this one is {}. Give the "
                  "optimizer a number of "
                  "slots, or run it with `shardstep run --slots`.",
                  mode_name(worker_.spec.mode)));
}

uint64_t WorkerCore::slot_seed(int64_t step, int slot) const {
  return shardstep::slot_seed(worker_.settings.seed, step, slot);
}

int64_t WorkerCore::begin_slots(int64_t steps) {
  const auto lock = enter();
  return elastic().begin_loop(steps, {});
}

int64_t WorkerCore::begin_loader(int64_t steps, int64_t examples, int64_t batch_size,
                                 bool shuffle) {
  const auto lock = enter();
  return elastic().begin_loop(steps, data_order(examples, batch_size, shuffle).describe());
}

std::optional<Slot> WorkerCore::next_slot(int64_t total_steps,
                                          const std::function<void(bool)>& advance) {
  const auto lock = enter();
  return elastic().next_slot(total_steps, advance);
}

void WorkerCore::begin_slot() {
  const auto lock = enter();
  requests_ = {};
  elastic().begin_slot();
}

void WorkerCore::leave_slots() noexcept {
  if (is_forked()) return;
  const std::unique_lock lock(mutex_, std::try_to_lock);
  auto* step_mode = dynamic_cast<ElasticStepMode*>(step_mode_.get());
  if (lock && step_mode != nullptr && !worker_.session().is_over()) step_mode->give_back();
}

std::vector<int64_t> WorkerCore::batch_indices(int64_t examples, int64_t batch_size, bool shuffle,
                                               Slot slot) {
  const auto lock = lock_in_parent();
  return data_order(examples, batch_size, shuffle).indices(slot.step, slot.slot);
}

DataOrder& WorkerCore::data_order(int64_t examples, int64_t batch_size, bool shuffle) {
  const DataOrder::Plan plan{examples, batch_size, slot_count(),
                             shuffle ? std::optional(worker_.settings.seed) : std::nullopt};
  return data_order_ && data_order_->plan() == plan ? *data_order_ : data_order_.emplace(plan);
}

}  // namespace shardstep
