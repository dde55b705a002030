#pragma once

#include <cstdint>
#include <functional>
#include <iterator>
#include <optional>
#include <string>
#include <utility>

namespace shardstep {

/// One of the gradients of one step. In a fixed job it is a rank's.
struct Slot {
  int64_t step = 0;
  int slot = 0;
};

/// A loader's length in passes over its data.
struct Epochs {
  int64_t count = 0;
};

/// Work between two steps that is shared among the workers. Each batch counts once.
struct Validation {
  int64_t batches = 0;
  /// Calls Job::mean() with what it finds in that batch. Job::validation() has the results.
  std::function<void(int64_t batch)> evaluate;
  /// In steps, or 0 for the end of each epoch. The loop's last step is always validated.
  int64_t every = 0;
};

struct SlotHooks {
  /// Moves registered state on by one step, which may have been `skipped`: steps a scheduler,
  /// updates a scaler. It must not use the optimizer's other calls. A fixed job calls it after each
  /// step. An elastic one calls it before each slot, on the state as it was in the step before.
  std::function<void(bool skipped)> advance;
  /// For logging and evaluation. It is called with the weights of `step` in the model, on the
  /// worker that takes the step's slot 0, and again if that slot is repeated. Its effect on
  /// gradients and random generators is undone, and in an elastic job that on buffers too.
  std::function<void(int64_t step)> each_step;
  /// The same after every step and its validation, the last included. It gets the steps done.
  std::function<void(int64_t steps)> after_step;
  Validation validation;
};

/// What Job::slots() or Job::loader() has been asked for.
struct LoopPlan {
  /// In steps, or else in epochs.
  int64_t length = 0;
  bool counts_epochs = false;
  /// For a loader. It has a number of examples, or else something that tells its stream apart.
  std::optional<int64_t> batch_size;
  int64_t examples = 0;
  bool shuffle = false;
  std::string stream;
  int64_t validation_batches = 0;
  int64_t validate_every = 0;
  bool has_after_step = false;
};

/// What a loop is to do next.
enum class LoopTask { kGradient, kValidation, kAfterStep };

/// What Job::slots() and Job::loader() return, for one range-based `for`.
template <typename Item>
class SlotRange {
 public:
  class Iterator {
   public:
    explicit Iterator(SlotRange& range) : range_(&range) { ++*this; }
    Item& operator*() { return item_.value(); }
    Iterator& operator++() {
      item_ = range_->next_();
      return *this;
    }
    bool operator==(std::default_sentinel_t /*end*/) const { return !item_; }

   private:
    SlotRange* range_;
    std::optional<Item> item_;
  };

  SlotRange(std::function<std::optional<Item>()> next, std::function<void()> leave)
      : next_(std::move(next)), leave_(std::move(leave)) {}
  SlotRange(const SlotRange&) = delete;
  SlotRange& operator=(const SlotRange&) = delete;
  ~SlotRange() { leave_(); }

  Iterator begin() { return Iterator(*this); }
  std::default_sentinel_t end() const { return {}; }

 private:
  std::function<std::optional<Item>()> next_;
  std::function<void()> leave_;
};

}  // namespace shardstep
