#pragma once

#include <cstdint>
#include <functional>
#include <iterator>
#include <optional>
#include <utility>

namespace shardstep {

/// One of the gradients of one step of an elastic job.
struct Slot {
  int64_t step = 0;
  int slot = 0;
};

struct SlotHooks {
  /// Moves registered state on by one step, which may have been `skipped`: steps a scheduler,
  /// updates a scaler. It is called before each slot, on the state as it was in the step before,
  /// and must not use the optimizer's other calls.
  std::function<void(bool skipped)> advance;
  /// For logging and evaluation. It is called with the weights of `step` in the model, on the
  /// worker that takes the step's slot 0, and again if that slot is repeated. Its effect on
  /// buffers, gradients and random generators is undone.
  std::function<void(int64_t step)> each_step;
};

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
