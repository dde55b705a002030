#include "server/store/push_staging.h"

#include "tests/support.h"

namespace shardstep {
namespace {

class StagingTest : public ::testing::Test {
 protected:
  /// The payload's one byte tells the pushes apart.
  bool push(uint32_t slot, uint32_t attempt, uint32_t revision) {
    const auto mark = static_cast<uint8_t>(10 * attempt + revision);
    return staging_.add(0, slot, {.attempt = attempt, .revision = revision},
                        Bytes::copy_of(&mark, 1));
  }

  /// Wants this revision of attempt 2 from each of the two slots. Returns true if they are there.
  bool decide(uint32_t first, uint32_t second) {
    decision_.contributions = {{.slot = 0, .attempt = 2, .revisions = {first}},
                               {.slot = 1, .attempt = 2, .revisions = {second}}};
    return !staging_.decide(decision_).empty();
  }

  std::vector<int> marks() {
    std::vector<int> marks;
    for (const Bytes& payload : staging_.take(0, decision_)) {
      marks.push_back(payload.empty() ? 0 : *payload.at<uint8_t>());
    }
    return marks;
  }

 private:
  PushStaging staging_{1, 2};
  msg::Decision decision_;
};

TEST_F(StagingTest, WaitsForTheRevisionThatWasCommitted) {
  push(0, 2, 1);
  push(1, 2, 1);
  EXPECT_FALSE(decide(3, 1));
  EXPECT_FALSE(push(0, 2, 2));
  EXPECT_TRUE(push(0, 2, 3));
  EXPECT_EQ(marks(), (std::vector{23, 21}));
}

TEST_F(StagingTest, IgnoresDuplicatesAndOlderAttempts) {
  push(0, 2, 1);
  push(0, 1, 9);
  EXPECT_FALSE(decide(1, 1));
  EXPECT_FALSE(push(0, 2, 1));
  EXPECT_TRUE(push(1, 2, 1));
  EXPECT_FALSE(push(1, 2, 1));
  EXPECT_EQ(marks(), (std::vector{21, 21}));
}

TEST_F(StagingTest, LeavesOutAPushThatTheCommitVoided) {
  push(0, 2, 1);
  push(1, 2, 1);
  EXPECT_TRUE(decide(0, 1));
  EXPECT_EQ(marks(), (std::vector{0, 21}));
}

}  // namespace
}  // namespace shardstep
