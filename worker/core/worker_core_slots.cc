// The part of WorkerCore that runs a loop over slots() or loader(), and keeps its metrics.

#include <fmt/format.h>

#include "worker/core/worker_core.h"

namespace shardstep {

StepLoop& WorkerCore::loop() const {
  if (loop_ != nullptr) return *loop_;
  throw UsageError(
      fmt::format("slots() and loader() are for elastic and fixed jobs, and this one is {}. Use a "
                  "plain DataLoader.",
                  mode_name(worker_.spec.mode)));
}

void WorkerCore::require_new_servers(const char* feature) const {
  if (worker_.session().start().revision < kRevisionOfTasks) throw server_too_old(feature);
}

uint64_t WorkerCore::slot_seed(int64_t step, int slot) const {
  return shardstep::slot_seed(worker_.settings.seed, step, slot);
}

uint64_t WorkerCore::validation_seed(int64_t batch) const {
  return shardstep::validation_seed(worker_.settings.seed, batch);
}

int64_t WorkerCore::begin_loop(const LoopPlan& plan) {
  const auto lock = enter();
  StepLoop& tasks = loop();
  if (plan.validation_batches > 0) require_new_servers("validation");
  if (plan.has_after_step) require_new_servers("after_step");
  if (!plan.stream.empty()) require_new_servers("a stream");
  const int64_t end = worker_.loop.begin(plan);
  tasks.begin_loop();
  return end;
}

// These two leave alone a step that overlaps.

std::optional<Slot> WorkerCore::next_slot(int64_t /*total_steps*/,
                                          const std::function<void(bool)>& advance) {
  const auto lock = lock_in_parent();
  worker_.session().check_open();
  return loop().next_slot(advance);
}

void WorkerCore::begin_slot() {
  const auto lock = lock_in_parent();
  worker_.session().check_open();
  reset_gradients(true);
  loop().begin_slot();
}

void WorkerCore::leave_slots() noexcept {
  if (is_forked()) return;
  const std::unique_lock lock(mutex_, std::try_to_lock);
  if (!lock || loop_ == nullptr) return;
  loop_->leave_loop();
  loop_->forget_task();
}

std::vector<int64_t> WorkerCore::batch_indices(int64_t examples, int64_t batch_size, bool shuffle,
                                               Slot slot) {
  const auto lock = lock_in_parent();
  return worker_.loop.batch_indices(examples, batch_size, shuffle, slot);
}

void WorkerCore::end_epoch_with(int64_t step) {
  const auto lock = lock_in_parent();
  worker_.loop.end_epoch_with(step);
}

std::pair<uint32_t, uint32_t> WorkerCore::lease_pattern() {
  const auto lock = lock_in_parent();
  const auto [position, stride] = loop().pattern();
  return {position, stride};
}

void WorkerCore::set_load_time(std::optional<double> seconds) {
  const auto lock = lock_in_parent();
  loop().set_load_time(seconds);
}

// ---- Metrics ----

void WorkerCore::add_to_mean(double value, double weight, const std::string& name) {
  const auto lock = lock_in_parent();
  if (loop_ != nullptr) require_new_servers("mean()");
  worker_.metrics.add(value, weight, name);
}

std::map<std::string, double> WorkerCore::means() {
  const auto lock = lock_in_parent();
  finish_pending_step();
  return means_of(worker_.metrics.of_step);
}

std::map<std::string, double> WorkerCore::validation() {
  const auto lock = lock_in_parent();
  finish_pending_step();
  return means_of(worker_.metrics.of_validation);
}

void WorkerCore::describe_step(msg::Commit& commit) {
  if (loop_ != nullptr) loop_->describe_step(commit);
  commit.metrics = worker_.metrics.take();
}

}  // namespace shardstep
