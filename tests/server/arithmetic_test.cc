#include <algorithm>
#include <cmath>
#include <limits>
#include <random>

#include <hwy/targets.h>

#include "server/optim/exact_sum.h"
#include "server/optim/kernels.h"
#include "tests/support.h"

namespace shardstep {
namespace {

TEST(ExactSum, LosesNoTermHoweverSmall) {
  ExactSum sum;
  sum.add(0x1p53);
  for (int i = 0; i < 1024; ++i) sum.add(0.25);
  EXPECT_EQ(sum.value(), 0x1p53 + 256);
  for (const double alone : {0.0, 0.1, std::numeric_limits<double>::denorm_min(), 1e308}) {
    ExactSum one;
    one.add(alone);
    EXPECT_EQ(one.value(), alone);
  }
}

TEST(ExactSum, IsTheSameInAnyOrderAndGrouping) {
  std::mt19937 random(1);
  std::vector<double> terms(1000);
  for (double& term : terms) term = std::exp(std::normal_distribution<>(0, 30)(random));
  ExactSum whole;
  for (const double term : terms) whole.add(term);

  std::shuffle(terms.begin(), terms.end(), random);
  std::array<ExactSum, 3> parts;
  for (const double term : terms) parts.at(random() % 3).add(term);
  ExactSum joined;
  for (const ExactSum& part : parts) joined.add(ExactSum(part.digits()));
  EXPECT_EQ(joined.digits(), whole.digits());
}

template <typename Check>
void on_every_target(Check check) {
  for (const int64_t target : hwy::SupportedAndGeneratedTargets()) {
    SCOPED_TRACE(hwy::TargetName(target));
    hwy::SetSupportedTargetsForTest(target);
    check();
  }
  hwy::SetSupportedTargetsForTest(0);
}

TEST(Kernels, TakeTheSameNormOnEveryTargetAndDoNotOverflow) {
  std::mt19937 random(2);
  std::vector<float> values(4093);
  for (float& value : values) value = std::normal_distribution<float>()(random);
  const double expected = kernels::sum_of_squares(values.data(), values.size());
  EXPECT_NEAR(expected, 4093, 400);
  const float huge = 0x1p127F;
  on_every_target([&] {
    EXPECT_EQ(kernels::sum_of_squares(values.data(), values.size()), expected);
    EXPECT_EQ(kernels::sum_of_squares(&huge, 1), 0x1p254);
  });
}

TEST(Kernels, NeverApplyANonFiniteGradient) {
  constexpr size_t kCount = 37;
  const UpdateRule rule = make_rule(OptimizerKind::SGD, {.lr = 1, .momentum = 0.9}, 1, 0);
  on_every_target([&] {
    for (size_t bad = 0; bad < kCount; ++bad) {
      std::vector<float> gradient(kCount, 1);
      gradient[bad] = bad % 2 == 0 ? NAN : -INFINITY;
      std::vector<float> weights(kCount);
      std::vector<float> momentum(kCount);
      const std::array<const float*, 1> slots = {gradient.data()};
      EXPECT_FALSE(kernels::step(
          rule, {slots}, {weights.data(), weights.data(), {momentum.data()}, {momentum.data()}},
          kCount));
      EXPECT_EQ(weights[bad], 0);
      EXPECT_EQ(momentum[bad], 0);
    }
  });
}

}  // namespace
}  // namespace shardstep
