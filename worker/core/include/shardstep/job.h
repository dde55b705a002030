#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "shardstep/slots.h"

namespace shardstep {

/// One worker's view of the job that it trains in. It belongs to a DistributedOptimizer.
class Job {
 public:
  virtual ~Job() = default;

  virtual const std::string& name() const = 0;
  virtual int rank() const = 0;
  virtual int world_size() const = 0;

  /// Where the optimizer runs: "servers" or "workers".
  virtual std::string step_on() const { return "servers"; }

  /// Steps done so far, restored and skipped ones included.
  virtual int64_t step() const = 0;
  /// Whether this run began from a checkpoint of an earlier one.
  virtual bool resumed() const = 0;
  /// Whether the last step changed no parameter, because a gradient on some rank was not finite.
  virtual bool skipped() const = 0;
  /// The norm of the last step's averaged gradient before clipping, if that step clipped.
  virtual std::optional<double> grad_norm() const = 0;

  /// A hash of this worker's parameters and buffers, to compare across workers.
  virtual std::string digest() = 0;

  /// Says that this worker is out of data. It adds nothing to the others' steps, which still
  /// divide by the world size, and returns with the latest weights once every worker has joined.
  virtual void join() = 0;

  /// Makes rank 0's parameters and buffers everybody's. Every rank calls it, between steps.
  virtual void push_weights() = 0;

  /// Returns once this step is durable on every server, or throws DataError. One rank alone may
  /// call it. With registered state it then waits for the others' next call.
  virtual void checkpoint() = 0;

  /// Keeps what `save` returns in each checkpoint, for this rank. If the job was resumed, `load`
  /// gets it back before this returns. `save` is called inside the optimizer's calls, so the state
  /// that goes with a step is that at the next step(), checkpoint() or close().
  virtual void register_state(const std::string& name, std::function<std::string()> save,
                              std::function<void(const std::string&)> load) = 0;
  /// For an object with `std::string state_dict()` and `load_state_dict(const std::string&)`. It
  /// must live until close().
  template <typename Object>
  void register_state(const std::string& name, Object& object) {
    register_state(
        name, [&object] { return object.state_dict(); },
        [&object](const std::string& state) { object.load_state_dict(state); });
  }

  /// In an asynchronous job: how many of this worker's pushes have had each staleness.
  virtual std::map<int64_t, int64_t> staleness() = 0;

  /// Enters `value` in the mean of that name over all slots or ranks of this step, or over all
  /// batches of a validation. It travels with step(). One value in a slot may go without a name,
  /// and is then the "loss".
  void mean(double value, double weight = 1, const std::string& name = {}) {
    add_to_mean(value, weight, name);
  }
  /// Those of the last step that is done. In an elastic job, read them in SlotHooks::after_step.
  virtual std::map<std::string, double> means() { return {}; }
  /// Those of that step's validation. Empty if it had none.
  virtual std::map<std::string, double> validation() { return {}; }
  /// The loader's passes over its data that are done, and whether the last step has ended one.
  virtual int64_t epoch() { return 0; }
  virtual bool epoch_ended() { return false; }

  // The rest is for elastic and fixed jobs.

  /// The gradients in a step.
  virtual int slot_count() const = 0;
  /// What the random generators are seeded with before that slot.
  virtual uint64_t slot_seed(int64_t step, int slot) const = 0;

  /// The slots that this worker computes, until the job has done `total_steps`. The body of the
  /// loop calls step() once. Before it, the model, the registered state and the random generators
  /// are put as that slot needs them. After the loop the model has the final weights, and they are
  /// durable.
  SlotRange<Slot> slots(int64_t total_steps, SlotHooks hooks = {}) {
    const int64_t end = begin_loop(with_hooks({.length = total_steps}, hooks));
    return {[this, end, hooks = std::move(hooks)] { return take_slot(end, hooks); },
            [this] { leave_slots(); }};
  }

  /// slots() over a map-style dataset such as a torch::data::Dataset, giving each slot's batch.
  /// Each epoch is a new shuffle, and leaves out the examples that would not fill a last step.
  /// Running it again with the same length takes that much more.
  template <typename Dataset>
  auto loader(Dataset& dataset, int64_t batch_size, int64_t total_steps, SlotHooks hooks = {},
              bool shuffle = true) {
    return batches(dataset, {.length = total_steps, .batch_size = batch_size, .shuffle = shuffle},
                   std::move(hooks));
  }
  template <typename Dataset>
  auto loader(Dataset& dataset, int64_t batch_size, Epochs epochs, SlotHooks hooks = {},
              bool shuffle = true) {
    return batches(dataset,
                   {.length = epochs.count,
                    .counts_epochs = true,
                    .batch_size = batch_size,
                    .shuffle = shuffle},
                   std::move(hooks));
  }

 protected:
  // A virtual call that has a body here is one that a program's stand-in for a Job need not have.

  virtual void add_to_mean(double /*value*/, double /*weight*/, const std::string& /*name*/) {}
  /// Returns the step at which the loop ends.
  virtual int64_t begin_loop(const LoopPlan& plan) { return plan.length; }
  /// Finishes the last task, and waits for the next. For a validation the slot is the batch.
  virtual std::optional<Slot> next_slot(int64_t total_steps,
                                        const std::function<void(bool)>& advance) = 0;
  virtual LoopTask task() const { return LoopTask::kGradient; }
  /// Whether SlotHooks::each_step is to run before the slot in hand.
  virtual bool opens_step(Slot slot) const { return slot.slot == 0; }
  virtual void begin_slot() = 0;
  virtual void leave_slots() noexcept = 0;
  virtual std::vector<int64_t> batch_indices(int64_t examples, int64_t batch_size, bool shuffle,
                                             Slot slot) = 0;

 private:
  static LoopPlan with_hooks(LoopPlan plan, const SlotHooks& hooks) {
    plan.validation_batches = hooks.validation.evaluate ? hooks.validation.batches : 0;
    plan.validate_every = hooks.validation.every;
    plan.has_after_step = hooks.after_step != nullptr;
    return plan;
  }

  template <typename Dataset>
  auto batches(Dataset& dataset, LoopPlan plan, SlotHooks hooks) {
    using Batch = decltype(dataset.get_batch(std::vector<size_t>()));
    plan.examples = static_cast<int64_t>(dataset.size().value());
    const int64_t end = begin_loop(with_hooks(plan, hooks));
    auto next = [=, this, &dataset, hooks = std::move(hooks)]() -> std::optional<Batch> {
      const auto slot = take_slot(end, hooks);
      if (!slot) return std::nullopt;
      const auto indices =
          batch_indices(plan.examples, plan.batch_size.value_or(0), plan.shuffle, *slot);
      return dataset.get_batch(std::vector<size_t>(indices.begin(), indices.end()));
    };
    return SlotRange<Batch>(std::move(next), [this] { leave_slots(); });
  }

  std::optional<Slot> take_slot(int64_t total_steps, const SlotHooks& hooks) {
    while (const auto slot = next_slot(total_steps, hooks.advance)) {
      if (task() == LoopTask::kAfterStep) {
        hooks.after_step(slot->step);
      } else if (task() == LoopTask::kValidation) {
        begin_slot();
        hooks.validation.evaluate(slot->slot);
      } else {
        if (hooks.each_step && opens_step(*slot)) hooks.each_step(slot->step);
        begin_slot();
        return slot;
      }
    }
    return std::nullopt;
  }
};

}  // namespace shardstep
