#include <cfloat>
#include <cmath>

#include "common/wire/bf16_payload.h"
#include "tests/support.h"
#include "worker/core/net/gradient_encoder.h"
#include "worker/core/net/push_queue.h"

namespace shardstep {
namespace {

using namespace std::chrono_literals;
using ::testing::ElementsAre;
using ::testing::Pair;

/// Chunks 20 down to 1, of which the first four leave.
PushQueue full_queue(bool favours_first_layers) {
  PushQueue queue(100);
  if (favours_first_layers) queue.favour_first_layers();
  for (uint32_t chunk = 20; chunk > 0; --chunk) {
    queue.add({chunk, 1, Bytes::allocate(100)}, false);
    EXPECT_EQ(queue.take(Time()).has_value(), chunk > 16);
  }
  return queue;
}

/// The chunks that may leave now, each with its revision.
std::vector<std::pair<int, int>> departures(PushQueue& queue) {
  std::vector<std::pair<int, int>> all;
  while (const auto next = queue.take(Time()))
    all.emplace_back(next->chunk.chunk, next->chunk.revision);
  return all;
}

TEST(PushQueue, StopsAtItsWindowAndThenSendsBuffersAndTheNewestInOrder) {
  for (const bool favours_first_layers : {false, true}) {
    PushQueue queue = full_queue(favours_first_layers);
    const uint32_t next = favours_first_layers ? 1 : 16;
    queue.add({next, 7, Bytes::allocate(100)}, false);
    queue.add({30, 2, Bytes::allocate(100)}, true);
    for (int i = 0; i < 2; ++i) queue.credit(Time() + 1ms);
    EXPECT_THAT(departures(queue), ElementsAre(Pair(30, 2), Pair(next, 7)));
  }
}

TEST(PushQueue, OnceWeightsComeTheyAndNotCreditsMakeRoom) {
  PushQueue queue = full_queue(false);
  queue.on_answer(20);
  EXPECT_THAT(departures(queue), ElementsAre(Pair(16, 1)));
  for (int i = 0; i < 4; ++i) queue.credit(Time() + 1ms);
  EXPECT_THAT(departures(queue), ElementsAre());
  queue.on_answer(18);  // Chunk 19 may wait for a worker that sends in another order.
  EXPECT_THAT(departures(queue), ElementsAre(Pair(15, 1), Pair(14, 1)));
  for (int i = 0; i < 3; ++i) queue.credit(Time() + 2ms);
  EXPECT_THAT(departures(queue), ElementsAre(Pair(13, 1))) << "all has arrived, so it must go on";
}

/// The share of a link's rate that a queue comes to use, and its window then.
std::pair<double, uint64_t> use_of_link(double bytes_a_second, Duration round_trip) {
  constexpr uint32_t kChunk = 256U << 10U;
  constexpr uint32_t kChunks = 20'000;
  const auto for_each = std::chrono::duration_cast<Duration>(1s * (kChunk / bytes_a_second));
  const Bytes payload = BytePool().take(kChunk);
  PushQueue queue(kChunk);
  for (uint32_t chunk = 0; chunk < kChunks; ++chunk) queue.add({chunk, 1, payload}, false);
  Time now;
  Time link_free;
  for (std::deque<Time> credits; !queue.empty(); credits.pop_front()) {
    while (const auto departure = queue.take(now)) {
      link_free = std::max(link_free, now) + for_each;
      if (departure->wants_credit) credits.push_back(link_free + round_trip);
    }
    now = credits.at(0);
    queue.credit(now);
  }
  return {seconds(kChunks * for_each) / seconds(link_free - Time()), queue.window()};
}

TEST(PushQueue, FillsALongFatLinkAndKeepsLittleOnASlowOne) {
  EXPECT_GT(use_of_link(1.25e9, 50ms).first, 0.85);
  const auto [use, window] = use_of_link(6e6, 1ms);
  EXPECT_GT(use, 0.99);
  EXPECT_LT(window, 5 * (256U << 10U));  // The least is four chunks.
}

float as_sent(GradientEncoder& encoder, float value, uint32_t revision) {
  return *from_bf16(encoder.narrow({0, revision, Bytes::copy_of(&value, sizeof value)}), BytePool())
              .at<float>();
}

TEST(GradientEncoder, FeedsBackOnlyWhatWasApplied) {
  constexpr float kValue = 1.001F;  // It rounds to 1.
  GradientEncoder encoder(true);
  double sum = 0;
  for (int step = 0; step < 1000; ++step) {
    as_sent(encoder, NAN, 1);
    encoder.end_round({});         // Skipped.
    as_sent(encoder, 1000.7F, 1);  // Replaced.
    sum += as_sent(encoder, kValue, 2);
    encoder.end_round(std::vector<uint32_t>{2});
  }
  EXPECT_NEAR(sum, 1000.0 * kValue, 0x1p-8 + 1000 * 0x1p-24);
}

TEST(GradientEncoder, KeepsFiniteValuesFiniteAndOthersNot) {
  GradientEncoder encoder(false);
  EXPECT_EQ(as_sent(encoder, 1.001F, 1), 1);
  EXPECT_EQ(as_sent(encoder, -FLT_MAX, 1), -0x1.fep127F);
  EXPECT_EQ(as_sent(encoder, INFINITY, 1), INFINITY);
  EXPECT_TRUE(std::isnan(as_sent(encoder, NAN, 1)));
}

}  // namespace
}  // namespace shardstep
