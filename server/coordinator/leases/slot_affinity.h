#pragma once

#include <map>
#include <optional>
#include <vector>

#include "server/coordinator/leases/lease_table.h"
#include "server/coordinator/leases/slot_window.h"

namespace shardstep {

/// Deals out slots in turn among the workers that load batches ahead, so that each can tell which
/// to load. A slot waits for its owner unless another worker would be done with it sooner, even
/// though that one must load it first.
class SlotAffinity {
 public:
  /// The slots on offer. Slot 0 of `table` has the number `first`, and those from `limit` must
  /// wait.
  struct Offer {
    const LeaseTable& table;
    uint64_t first;
    uint64_t limit;
  };

  /// `load_us` is as in Request.
  void on_request(uint32_t worker, int64_t load_us, Time now);
  void on_lease(uint32_t worker, Time now);
  void forget(uint32_t worker);

  /// As in Lease.
  uint32_t position(uint32_t worker) const;
  uint32_t stride() const { return static_cast<uint32_t>(order_.size()); }

  /// The lowest free slot that is the worker's own. All are, to one that does not load ahead. The
  /// offer must have a free slot below its limit, for this and the next.
  std::optional<uint32_t> own_slot(uint32_t worker, const Offer& offer) const;
  /// The lowest free slot, if the worker should take it from its owner.
  std::optional<uint32_t> slot_to_steal(uint32_t worker, const Offer& offer,
                                        const SlotWindow& paces, Time now) const;

 private:
  struct Owner {
    double load_seconds = 0;
    /// When it last asked for a lease, or got one.
    Time last_active;
  };

  /// By seat.
  std::map<uint32_t, Owner> owners_;
  /// The same seats.
  std::vector<uint32_t> order_;
};

}  // namespace shardstep
