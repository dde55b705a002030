#pragma once

#include <map>
#include <optional>
#include <set>
#include <vector>

#include "common/base/clock.h"

namespace shardstep {

/// Who holds which of some numbered pieces of work: a step's slots, or a validation's batches. A
/// worker holds one at most. Each is free, then held, and at last delivered.
class LeaseTable {
 public:
  struct Slot {
    uint32_t attempt = 0;
    /// Until it is delivered.
    std::optional<uint32_t> holder;
    /// A script that raises gives its slot back on the way out.
    std::optional<uint32_t> given_back_by;
    bool accepted = false;
    std::optional<Time> computing_since;
    bool is_committed = false;
    /// How many of its holders have been lost, and how many have taken too long.
    uint32_t losses = 0;
    uint32_t overruns = 0;
  };

  /// Begins again, with `size` slots that are all free.
  void reset(uint32_t size);

  uint32_t size() const { return static_cast<uint32_t>(slots_.size()); }
  const Slot& at(uint32_t slot) const { return slots_.at(slot); }
  const std::set<uint32_t>& free() const { return free_; }
  std::optional<uint32_t> held_by(uint32_t worker) const;
  bool has_holder() const { return !held_.empty(); }
  /// Whether no slot has ever been leased.
  bool is_untouched() const { return is_untouched_; }
  bool is_all_committed() const { return committed_ == slots_.size(); }
  bool is_delivered(uint32_t slot) const { return at(slot).is_committed && !at(slot).holder; }

  /// The slot must be free. Returns the lease's attempt.
  uint32_t lease(uint32_t slot, uint32_t worker);
  // The worker must hold a slot for these three.
  void accept(uint32_t worker, std::optional<Time> computing_since);
  void commit(uint32_t worker);
  void deliver(uint32_t worker);
  // These three free the worker's slot, and return it, if it has one.
  std::optional<uint32_t> release(uint32_t worker);
  std::optional<uint32_t> give_back(uint32_t worker);
  std::optional<uint32_t> lose(uint32_t worker);

  struct Overrun {
    uint32_t slot;
    uint32_t holder;
    Duration taken;
  };
  /// Frees the first slot that has been computed for too long. That is `timeout` at first, and then
  /// doubles, so that a slot which is slow for everybody is finished in the end.
  std::optional<Overrun> release_overdue(Time now, Duration timeout);

 private:
  std::vector<Slot> slots_;
  std::set<uint32_t> free_;
  /// By seat.
  std::map<uint32_t, uint32_t> held_;
  size_t committed_ = 0;
  bool is_untouched_ = true;
};

}  // namespace shardstep
