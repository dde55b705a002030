#include "server/coordinator/leases/lease_table.h"

#include <algorithm>
#include <utility>

namespace shardstep {

void LeaseTable::reset(uint32_t size) {
  *this = {};
  slots_.resize(size);
  for (uint32_t slot = 0; slot < size; ++slot) free_.insert(free_.end(), slot);
}

std::optional<uint32_t> LeaseTable::held_by(uint32_t worker) const {
  const auto held = held_.find(worker);
  return held == held_.end() ? std::nullopt : std::optional(held->second);
}

uint32_t LeaseTable::lease(uint32_t slot, uint32_t worker) {
  is_untouched_ = false;
  free_.erase(slot);
  held_[worker] = slot;
  Slot& leased = slots_.at(slot);
  leased.holder = worker;
  leased.accepted = false;
  leased.computing_since.reset();
  return ++leased.attempt;
}

void LeaseTable::accept(uint32_t worker, std::optional<Time> computing_since) {
  Slot& slot = slots_[held_.at(worker)];
  slot.accepted = true;
  slot.computing_since = computing_since;
}

void LeaseTable::commit(uint32_t worker) {
  if (!std::exchange(slots_[held_.at(worker)].is_committed, true)) ++committed_;
}

void LeaseTable::deliver(uint32_t worker) {
  commit(worker);
  slots_[held_.extract(worker).mapped()].holder.reset();
}

std::optional<uint32_t> LeaseTable::release(uint32_t worker) {
  const std::optional<uint32_t> slot = held_by(worker);
  if (!slot) return slot;
  held_.erase(worker);
  free_.insert(*slot);
  slots_[*slot].holder.reset();
  if (std::exchange(slots_[*slot].is_committed, false)) --committed_;
  return slot;
}

std::optional<uint32_t> LeaseTable::give_back(uint32_t worker) {
  const std::optional<uint32_t> slot = release(worker);
  if (slot) slots_[*slot].given_back_by = worker;
  return slot;
}

std::optional<uint32_t> LeaseTable::lose(uint32_t worker) {
  for (Slot& slot : slots_) {
    // When many die at once, a slot passes through several that are dead already.
    if (slot.holder == worker ? slot.accepted : slot.given_back_by == worker) ++slot.losses;
  }
  return release(worker);
}

std::optional<LeaseTable::Overrun> LeaseTable::release_overdue(Time now, Duration timeout) {
  for (uint32_t i = 0; i < size(); ++i) {
    Slot& slot = slots_[i];
    const Duration taken = now - slot.computing_since.value_or(now);
    if (!slot.holder || taken / (int64_t{1} << std::min(slot.overruns, 32U)) <= timeout) continue;
    const Overrun overrun{i, *slot.holder, taken};
    ++slot.overruns;
    release(overrun.holder);
    return overrun;
  }
  return std::nullopt;
}

}  // namespace shardstep
