#include "server/coordinator/leases/slot_affinity.h"

#include <gtest/gtest.h>

namespace shardstep {
namespace {

using namespace std::chrono_literals;

/// Workers 0 and 1 take 100 ms for a slot, and a second to load a batch that they lack.
class Affinity : public ::testing::Test {
 protected:
  Affinity() {
    table.reset(5);
    for (uint32_t worker = 0; worker < 2; ++worker) {
      affinity.on_request(worker, 1'000'000, now);
      paces.on_slot(worker, 0.1);
    }
  }

  /// Takes all that the worker owns of the second step, whose slots are numbered from 5.
  std::vector<uint32_t> take_own(uint32_t worker) {
    std::vector<uint32_t> taken;
    while (!table.free().empty()) {
      const auto slot = affinity.own_slot(worker, offer);
      if (!slot) break;
      table.lease(*slot, worker);
      table.deliver(worker);
      taken.push_back(*slot);
    }
    return taken;
  }

  const Time now;
  LeaseTable table;
  const SlotAffinity::Offer offer{table, 5, 5};
  SlotWindow paces{JobSpec{.addresses = {"server"}}, 5};
  SlotAffinity affinity;
};

TEST_F(Affinity, SlotsAreDealtInTurnThroughTheSteps) {
  EXPECT_EQ(take_own(0), std::vector<uint32_t>({1, 3}));
  EXPECT_EQ(take_own(1), std::vector<uint32_t>({0, 2, 4}));
}

TEST_F(Affinity, ASlotWaitsForItsOwnerWhileThatIsSooner) {
  take_own(0);
  EXPECT_EQ(affinity.slot_to_steal(0, offer, paces, now), std::nullopt);
}

TEST_F(Affinity, ASlowOrIdleOwnerLosesItsSlot) {
  take_own(0);
  EXPECT_EQ(affinity.slot_to_steal(0, offer, paces, now + 1s), 0);
  paces.on_slot(1, 5);
  EXPECT_EQ(affinity.slot_to_steal(0, offer, paces, now), 0);
}

TEST_F(Affinity, ThoseWhoStayInheritAndOthersTakeAnything) {
  EXPECT_EQ(affinity.own_slot(7, offer), 0);
  affinity.forget(0);
  EXPECT_EQ(take_own(1).size(), 5);
}

}  // namespace
}  // namespace shardstep
