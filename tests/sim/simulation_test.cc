#include <gtest/gtest.h>

#include "tests/sim/world.h"

namespace shardstep::sim {
namespace {

TEST(Simulation, KeepsEveryPromiseUnderFaults) {
  constexpr uint64_t kSeeds = 500;
  uint64_t faults = 0;
  uint64_t failed_reads = 0;
  for (uint64_t seed = 0; seed < kSeeds; ++seed) {
    const Plan plan = plan_for(seed);
    const Outcome outcome = simulate(plan);
    ASSERT_TRUE(outcome.violation.empty()) << describe_failure(plan, outcome);
    faults += outcome.faults;
    failed_reads += outcome.failed_reads;
  }
  EXPECT_GT(faults, kSeeds);
  EXPECT_GT(failed_reads, kSeeds / 2);
}

TEST(Simulation, ReplaysExactly) {
  for (uint64_t seed = 0; seed < 30; ++seed) {
    const Outcome first = simulate(plan_for(seed));
    const Outcome second = simulate(plan_for(seed));
    EXPECT_EQ(std::pair(first.events, first.messages), std::pair(second.events, second.messages));
  }
}

TEST(Simulation, AShardThatRegistersAgainBeforeItIsMissedBreaksNoProtocol) {
  for (const uint64_t seed : {16197, 48342}) {
    Plan plan = plan_for(seed);
    plan.read_faults = 0;
    EXPECT_EQ(simulate(plan).violation, "");
  }
}

TEST(Simulation, RareSeedsThatOnceFailedPass) {
  for (const uint64_t seed : {6395, 9033, 14416, 15479, 17954, 19063, 36498, 94515, 112523, 117141,
                              118553, 143629, 143790, 179878, 183835}) {
    EXPECT_EQ(simulate(plan_for(seed)).violation, "") << seed;
  }
}

TEST(Simulation, CatchesEachPlantedBug) {
  for (const Bug bug : {Bug::kNoEpochCheck, Bug::kNoDuplicateCheck, Bug::kEarlyRetirement,
                        Bug::kReplyBeforeSync, Bug::kReadErrorIsDamage, Bug::kLatePushIsFresh,
                        Bug::kNoFencing, Bug::kNoMajority, Bug::kAnswerBeforeBackup}) {
    uint64_t seed = 0;
    const auto shows = [&] {
      const Plan plan = plan_for(seed, bug);
      // Old copies can only do harm where one server has them all.
      return (bug != Bug::kNoFencing || plan.is_split) && !simulate(plan).violation.empty();
    };
    const uint64_t seeds = bug == Bug::kNoFencing ? 5000 : 500;
    while (seed < seeds && !shows()) ++seed;
    EXPECT_LT(seed, seeds) << "bug " << static_cast<int>(bug);
    EXPECT_EQ(simulate(plan_for(seed)).violation, "");
  }
}

double messages_per_step_and_pair(Mode mode, uint32_t workers, uint32_t servers) {
  const auto messages = [&](int64_t steps) {
    const Outcome outcome = simulate({.mode = mode,
                                      .servers = servers,
                                      .workers = workers,
                                      .slots = workers,
                                      .tensors = servers,
                                      .steps = steps});
    EXPECT_EQ(outcome.violation, "");
    return static_cast<double>(outcome.messages);
  };
  return (messages(3) - messages(1)) / 2 / workers / servers;
}

TEST(Simulation, MessagesGrowNoFasterThanWorkersTimesShards) {
  for (const Mode mode : {Mode::Sync, Mode::Elastic}) {
    const double small = messages_per_step_and_pair(mode, 16, 4);
    const double large = messages_per_step_and_pair(mode, 256, 32);
    std::cout << mode_name(mode) << ": " << small
              << " messages a step for each worker and shard of 16 x 4, " << large
              << " of 256 x 32\n";
    EXPECT_LE(large, small);
    EXPECT_GE(large, 2);  // A push and its answer.
  }
}

}  // namespace
}  // namespace shardstep::sim
