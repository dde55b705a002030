#include "common/wire/quantize.h"

#include <cfloat>
#include <cmath>
#include <cstring>
#include <random>

#include <gtest/gtest.h>
#include <hwy/targets.h>

#include "common/job/fragments.h"
#include "shardstep/error.h"

namespace shardstep {
namespace {

using Floats = std::vector<float>;

Bytes bytes_from(const Floats& values) {
  return Bytes::copy_of(values.data(), values.size() * sizeof(float));
}
Floats floats_in(const Bytes& bytes) { return {bytes.at<float>(), bytes.at<float>(bytes.size())}; }

Floats noise(size_t count, uint64_t seed) {
  std::mt19937_64 random(seed);
  Floats values(count);
  for (float& value : values) value = std::normal_distribution<float>()(random);
  return values;
}

class Quantize : public testing::TestWithParam<Codec> {
 protected:
  static float levels() { return GetParam() == Codec::Int8 ? 127 : 7; }

  Floats round_trip(const QuantizeInput& input, std::span<const Segment> segments = {}) const {
    const auto whole = one_segment(input.values.size());
    if (segments.empty()) segments = whole;
    return floats_in(dequantize(GetParam(), segments, quantize(GetParam(), segments, input, pool_),
                                input.base, pool_));
  }

  BytePool pool_;
};

TEST_P(Quantize, GivesTheNearestMultipleOfEachBlocksScaleAtEveryLength) {
  for (size_t count = 1; count < 300; ++count) {
    const Floats values = noise(count, count);
    Floats expected;
    for (size_t first = 0; first < count; first += 128) {
      const auto block = std::span(values).subspan(first, std::min<size_t>(128, count - first));
      float scale = 0;
      for (const float value : block) scale = std::max(scale, std::abs(value) / levels());
      for (const float value : block) expected.push_back(std::nearbyint(value / scale) * scale);
    }
    ASSERT_EQ(round_trip({.values = bytes_from(values)}), expected) << count;
    // A shard tells a quantised push from a plain one by this.
    ASSERT_NE(quantized_size(GetParam(), one_segment(4 * count)), 4 * count);
  }
}

TEST_P(Quantize, WhatIsNotFiniteArrivesSoAndLeavesNoError) {
  for (const float bad : {NAN, INFINITY, -INFINITY}) {
    for (const size_t place : {0, 77, 127, 128, 299}) {
      Floats values = noise(300, place);
      values[place] = bad;
      const Bytes error = bytes_from(Floats(300));
      const Floats got = round_trip({.values = bytes_from(values), .owed = error, .lost = error});
      for (size_t i = 0; i < got.size(); ++i) {
        ASSERT_EQ(std::isnan(got[i]), i / 128 == place / 128) << place << " " << i;
        ASSERT_TRUE(std::isfinite(error.at<float>()[i]));
      }
    }
  }
}

TEST_P(Quantize, TheLargestAndSmallestValuesStayFinite) {
  for (const float extreme : {FLT_MAX, FLT_MIN, FLT_TRUE_MIN, 200 * FLT_TRUE_MIN, 0.0F}) {
    const Floats got = round_trip({.values = bytes_from({extreme, -extreme, 0})});
    EXPECT_NEAR(got[0], extreme, std::max(extreme * 1e-4, 100.0 * FLT_TRUE_MIN));
    EXPECT_EQ(got, (Floats{got[0], -got[0], 0}));
  }
}

TEST_P(Quantize, FeedbackAndStochasticRoundingBothDeliverAValueBelowOneStep) {
  constexpr int kSteps = 4000;
  const float small = 0.2F / levels();
  const Bytes values = bytes_from({1, small, 0});
  const Bytes error = bytes_from(Floats(3));
  double fed_back = 0;
  double stochastic = 0;
  for (int step = 0; step < kSteps; ++step) {
    fed_back += round_trip({.values = values, .owed = error, .lost = error})[1];
    const Floats got = round_trip({.values = values, .seed = [&](uint32_t) { return step; }});
    stochastic += got[1];
    ASSERT_EQ(got[2], 0);
    ASSERT_FLOAT_EQ(got[0], 1);
  }
  EXPECT_EQ(round_trip({.values = values})[1], 0);
  EXPECT_NEAR(fed_back, kSteps * small, 1 / levels());
  EXPECT_NEAR(stochastic, kSteps * small, 0.1 * kSteps * small);
}

TEST_P(Quantize, NeitherTheCpuNorTheCutChangesABit) {
  constexpr uint32_t kCount = 2 * kBlockElements + 70;
  const QuantizeInput input{.values = bytes_from(noise(kCount, 1)),
                            .base = bytes_from(noise(kCount, 2)),
                            .seed = [](uint32_t) { return 5; }};
  const Floats expected = round_trip(input);
  const std::array<Segment, 2> cut{
      {{0, 0, kBlockElements, 0},
       {0, kBlockElements, kCount - kBlockElements, 4 * kBlockElements}}};
  EXPECT_EQ(round_trip(input, cut), expected);
  for (const auto target : hwy::SupportedAndGeneratedTargets()) {
    hwy::SetSupportedTargetsForTest(target);
    EXPECT_EQ(round_trip(input), expected) << hwy::TargetName(target);
  }
  hwy::SetSupportedTargetsForTest(0);
}

TEST_P(Quantize, ATensorsScaleIsItsOwn) {
  Floats values(32, 1e-6F);
  std::fill_n(values.begin(), 16, 1e6F);
  const std::array<Segment, 2> tensors{{{0, 0, 10, 0}, {1, 0, 16, 64}}};
  const Floats got = round_trip({.values = bytes_from(values)}, tensors);
  EXPECT_FLOAT_EQ(got[9], 1e6F);
  EXPECT_EQ(got[10], 0);
  EXPECT_FLOAT_EQ(got[16], 1e-6F);
}

TEST_P(Quantize, APayloadOfAnotherSizeIsRefused) {
  EXPECT_THROW(dequantize(GetParam(), one_segment(400), Bytes::allocate(3), {}, pool_),
               ProtocolError);
}

INSTANTIATE_TEST_SUITE_P(Codecs, Quantize, testing::Values(Codec::Int8, Codec::Int4),
                         [](const auto& info) { return EnumNameCodec(info.param); });

TEST(Fragments, EachFallsDueOnceAPeriodInOrder) {
  for (uint32_t period = 1; period < 30; ++period) {
    for (uint32_t count = 1; count <= period; ++count) {
      const JobSpec spec{.mode = Mode::Local, .local_steps = period, .fragments = count};
      uint64_t step = 0;
      for (uint32_t round = 0; round < 2 * count; ++round) {
        const uint64_t due = next_round_due(spec, step);
        ASSERT_GE(due - step, period / count);
        ASSERT_EQ(next_round_due(spec, due - 1), due);
        ASSERT_EQ(fragment_due_at(spec, due), round % count);
        step = due;
      }
      ASSERT_EQ(step, 2 * period);
    }
  }
}

}  // namespace
}  // namespace shardstep
