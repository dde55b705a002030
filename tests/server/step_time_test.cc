#include "server/coordinator/leases/slot_window.h"
#include "server/coordinator/stats/step_time_meter.h"
#include "tests/support.h"

namespace shardstep {
namespace {

using namespace std::chrono_literals;
using ::testing::HasSubstr;

/// Ten steps of a second each, on four workers.
class StepTimeTest : public ::testing::Test {
 protected:
  StepTime measure(uint32_t servers, int64_t compute_ms, int64_t busy_ms, double held_back = 0) {
    for (int64_t step = 0; step < 10; ++step) {
      now_ += 1s;
      for (uint32_t rank = 0; rank < 4; ++rank)
        meter_.on_activity(rank, rank, worker_label(rank, {}),
                           {.computing_us = step * compute_ms * 1000}, now_);
      meter_.on_shard_busy(0, step * busy_ms * 1000, now_);
      if (step > 0) meter_.on_held_back(held_back, now_);
      meter_.on_clip(clips_);
    }
    return meter_.measure(make_spec({1}, servers, 4), 4, 1, now_).value_or(StepTime());
  }
  void clip_every_step() { clips_ = true; }

 private:
  StepTimeMeter meter_;
  Time now_;
  bool clips_ = false;
};

TEST_F(StepTimeTest, AJobThatComputesGetsNoAdvice) {
  const StepTime time = measure(4, 900, 60);
  EXPECT_NEAR(time.compute, 0.9, 1e-6);
  EXPECT_NEAR(time.servers, 0.06, 1e-6);
  EXPECT_NEAR(time.link, 0.04, 1e-6);
  EXPECT_EQ(time.advice, "");
}

TEST_F(StepTimeTest, BusyServersNeedThreads) {
  EXPECT_THAT(measure(4, 200, 700).advice, HasSubstr("--threads"));
}

TEST_F(StepTimeTest, CheckpointsAreNotTakenForTheLink) {
  const StepTime time = measure(4, 200, 0, 0.7);
  EXPECT_NEAR(time.checkpoints, 0.7, 1e-6);
  EXPECT_THAT(time.advice, HasSubstr("checkpoint_every"));
}

TEST_F(StepTimeTest, TooFewServersAreTheFirstThingToMend) {
  EXPECT_THAT(measure(1, 100, 50).advice, HasSubstr("4.0 times what a worker's does"));
}

TEST_F(StepTimeTest, FullLinksNeedANarrowerWire) {
  EXPECT_THAT(measure(4, 100, 50).advice, HasSubstr("bf16"));
}

TEST_F(StepTimeTest, ALongBackwardCanHideTheLinksOnlyOnTheWorkers) {
  EXPECT_THAT(measure(4, 450, 50).advice, HasSubstr("until backward has ended"));
}

TEST_F(StepTimeTest, AJobThatIsAlwaysClippedIsSentToTheWorkers) {
  clip_every_step();
  const StepTime time = measure(4, 100, 50);
  EXPECT_TRUE(time.is_clip_bound);
  EXPECT_THAT(time.advice, HasSubstr("step_on=\"workers\""));
}

TEST(SlotWindow, GrowsWithASlowWorkerAndNotWithJitter) {
  SlotWindow window(make_spec({int64_t{1} << 26U}, 1, 64), 6);
  for (uint32_t worker = 0; worker < 3; ++worker) window.on_slot(worker, 1 + 0.2 * worker);
  window.adapt();
  EXPECT_EQ(window.size(3), 3);
  window.on_slot(3, 2);
  window.adapt();
  EXPECT_EQ(window.size(4), 5);
  window.on_slot(4, 100);
  window.adapt();
  EXPECT_EQ(window.size(5), 6);
}

}  // namespace
}  // namespace shardstep
