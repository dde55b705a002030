#include "server/coordinator/leases/slot_affinity.h"

#include <algorithm>

namespace shardstep {

void SlotAffinity::on_request(uint32_t worker, int64_t load_us, Time now) {
  if (load_us < 0) return forget(worker);
  if (!owners_.contains(worker)) order_.insert(order_.begin() + position(worker), worker);
  owners_[worker] = {static_cast<double>(load_us) / 1e6, now};
}

void SlotAffinity::on_lease(uint32_t worker, Time now) {
  if (const auto owner = owners_.find(worker); owner != owners_.end())
    owner->second.last_active = now;
}

void SlotAffinity::forget(uint32_t worker) {
  if (owners_.erase(worker) > 0) std::erase(order_, worker);
}

uint32_t SlotAffinity::position(uint32_t worker) const {
  return std::lower_bound(order_.begin(), order_.end(), worker) - order_.begin();
}

std::optional<uint32_t> SlotAffinity::own_slot(uint32_t worker, const Offer& offer) const {
  const std::set<uint32_t>& free = offer.table.free();
  const uint32_t lowest = *free.begin();
  if (!owners_.contains(worker)) return lowest;
  const uint64_t skipped =
      (position(worker) + stride() - (offer.first + lowest) % stride()) % stride();
  for (uint64_t slot = lowest + skipped; slot < offer.limit; slot += stride()) {
    if (free.contains(slot)) return slot;
  }
  return std::nullopt;
}

std::optional<uint32_t> SlotAffinity::slot_to_steal(uint32_t worker, const Offer& offer,
                                                    const SlotWindow& paces, Time now) const {
  const uint32_t lowest = *offer.table.free().begin();
  if (!owners_.contains(worker)) return lowest;
  const uint32_t owner = order_[(offer.first + lowest) % stride()];
  // On average the slot in hand is half done.
  double backlog = offer.table.held_by(owner) ? 0.5 : 0;
  for (uint32_t slot = lowest; slot < offer.table.size(); slot += stride())
    backlog += offer.table.free().contains(slot) ? 1 : 0;
  const double owners_pace =
      std::max(paces.pace(owner), seconds(now - owners_.at(owner).last_active));
  const bool is_sooner =
      paces.pace(worker) + owners_.at(worker).load_seconds < backlog * owners_pace;
  return is_sooner ? std::optional(lowest) : std::nullopt;
}

}  // namespace shardstep
