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

  // The rest is for elastic jobs.

  /// The gradients in a step.
  virtual int slot_count() const = 0;
  /// What the random generators are seeded with before that slot.
  virtual uint64_t slot_seed(int64_t step, int slot) const = 0;

  /// The slots that this worker is leased, until the job has done `total_steps`. The body of the
  /// loop calls step() once. Before it, the model, the registered state and the random generators
  /// are put as that slot needs them. After the loop the model has the final weights, and they are
  /// durable.
  SlotRange<Slot> slots(int64_t total_steps, SlotHooks hooks = {}) {
    const int64_t end = begin_slots(total_steps);
    return {[this, end, hooks = std::move(hooks)] { return take_slot(end, hooks); },
            [this] { leave_slots(); }};
  }

  /// slots() over a map-style dataset such as a torch::data::Dataset, giving each slot's batch.
  /// Each epoch is a new shuffle, and leaves out the examples that would not fill a last step.
  /// Running it again with the same number of steps takes that many more.
  template <typename Dataset>
  auto loader(Dataset& dataset, int64_t batch_size, int64_t total_steps, SlotHooks hooks = {},
              bool shuffle = true) {
    using Batch = decltype(dataset.get_batch(std::vector<size_t>()));
    const auto examples = static_cast<int64_t>(dataset.size().value());
    const int64_t end = begin_loader(total_steps, examples, batch_size, shuffle);
    auto next = [=, this, &dataset, hooks = std::move(hooks)]() -> std::optional<Batch> {
      const auto slot = take_slot(end, hooks);
      if (!slot) return std::nullopt;
      const auto indices = batch_indices(examples, batch_size, shuffle, *slot);
      return dataset.get_batch(std::vector<size_t>(indices.begin(), indices.end()));
    };
    return SlotRange<Batch>(std::move(next), [this] { leave_slots(); });
  }

 protected:
  // These two return the step at which the loop ends.
  virtual int64_t begin_slots(int64_t steps) { return steps; }
  virtual int64_t begin_loader(int64_t steps, int64_t /*examples*/, int64_t /*batch_size*/,
                               bool /*shuffle*/) {
    return steps;
  }
  virtual std::optional<Slot> next_slot(int64_t total_steps,
                                        const std::function<void(bool)>& advance) = 0;
  virtual void begin_slot() = 0;
  virtual void leave_slots() noexcept = 0;
  virtual std::vector<int64_t> batch_indices(int64_t examples, int64_t batch_size, bool shuffle,
                                             Slot slot) = 0;

 private:
  std::optional<Slot> take_slot(int64_t total_steps, const SlotHooks& hooks) {
    const auto slot = next_slot(total_steps, hooks.advance);
    if (!slot) return slot;
    if (slot->slot == 0 && hooks.each_step) hooks.each_step(slot->step);
    begin_slot();
    return slot;
  }
};

}  // namespace shardstep
