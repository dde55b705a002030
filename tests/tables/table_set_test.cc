#include <algorithm>
#include <cmath>
#include <numbers>

#include <hwy/targets.h>

#include "tests/tables/support.h"

namespace shardstep {
namespace {

using ::testing::Each;
using ::testing::ElementsAre;

class Tables : public WithScratch {
 protected:
  std::vector<float> fresh(const TensorSpec& table, const std::vector<int64_t>& ids) const {
    TableSet set({.tensors = {table}}, {kAmpleBytes, scratch});
    std::vector<float> rows(ids.size() * row_width(table));
    set.read_rows(0, ids, rows.data());
    EXPECT_EQ(set.counters().rows + set.counters().hits + set.counters().misses, 0);
    return rows;
  }

  static void step(TableSet& set, uint32_t tensor, const std::vector<int64_t>& ids) {
    const std::vector<float> gradients(ids.size() * kDim, 1);
    set.step(tensor, {.lr = 0.1}, 1, ids, gradients.data(), nullptr);
  }

  static uint64_t misses_in_reading(TableSet& set, uint32_t tensor,
                                    const std::vector<int64_t>& ids) {
    const uint64_t before = set.counters().misses;
    std::vector<float> weights(ids.size() * kDim);
    set.read_weights(tensor, ids, weights.data());
    return set.counters().misses - before;
  }

  static constexpr int64_t kDim = 64;
  const TensorSpec plain = make_table(kDim, OptimizerKind::SGD);
};

TEST_F(Tables, RevertPutsBackTheKeptRowsInMemoryAndOnDisk) {
  const TensorSpec table = make_table(kDim, OptimizerKind::Adagrad);
  const std::vector<int64_t> ids = id_range(0, 3000);
  for (const uint64_t memory : {kAmpleBytes, uint64_t{200} << 10U}) {
    TableSet set({.tensors = {table}}, {memory, scratch});
    const auto all_rows = [&] {
      std::vector<float> rows(ids.size() * row_width(table));
      set.read_rows(0, ids, rows.data());
      return rows;
    };
    step(set, 0, id_range(0, 2000));
    const std::vector<float> kept = all_rows();
    set.keep_version();
    step(set, 0, id_range(1000, 2000));
    ASSERT_NE(all_rows(), kept);
    set.revert();
    EXPECT_EQ(all_rows(), kept);
  }
}

TEST_F(Tables, NewRowsAreNormalNoise) {
  std::vector<float> values = fresh(plain, id_range(-4000, 8000));
  const auto count = static_cast<double>(values.size());
  for (float& value : values) value /= plain.init_std;
  for (const size_t lag : {1, 2, 32, 64}) {
    const double product =
        std::inner_product(values.begin() + lag, values.end(), values.begin(), 0.0);
    EXPECT_LT(std::abs(product / count), 4 / std::sqrt(count)) << "correlated at lag " << lag;
  }
  // Kolmogorov and Smirnov's test, at a level of 0.001.
  std::sort(values.begin(), values.end());
  double distance = 0;
  for (size_t i = 0; i < values.size(); ++i) {
    const double expected = std::erfc(-values[i] / std::numbers::sqrt2) / 2;
    distance = std::max(distance, std::abs(expected - static_cast<double>(i) / count));
  }
  EXPECT_LT(distance, 1.95 / std::sqrt(count));
  EXPECT_LT(values.front(), -4);
  EXPECT_GT(values.back(), 4);
}

TEST_F(Tables, NoiseDependsOnlyOnSeedIdAndColumn) {
  const std::vector<float> row = fresh(plain, {7});
  const std::vector<float> narrow = fresh(make_table(37, OptimizerKind::Adagrad), {7});
  EXPECT_TRUE(std::equal(row.begin(), row.begin() + 37, narrow.begin()));
  EXPECT_NE(row, fresh(plain, {7 + (int64_t{1} << 32U)}));
  EXPECT_NE(row, fresh(make_table(kDim, OptimizerKind::SGD, 2), {7}));
  EXPECT_NE(row, fresh(make_table(kDim, OptimizerKind::SGD, 7), {1}));
}

// Checkpoints leave these rows out, so other bits would change the models already saved.
TEST_F(Tables, NoiseHasTheBitsOfTheDiskFormatOnEveryTarget) {
  for (const int64_t target : hwy::SupportedAndGeneratedTargets()) {
    hwy::SetSupportedTargetsForTest(target);
    uint64_t digest = 0;
    for (const float value : fresh(make_table(77, OptimizerKind::SGD), id_range(-500, 1000))) {
      digest = mix_bits(digest + std::bit_cast<uint32_t>(value));
    }
    EXPECT_EQ(digest, 11034892137571523342U) << hwy::TargetName(target);
  }
  hwy::SetSupportedTargetsForTest(0);
}

TEST_F(Tables, WithoutNoiseNewRowsAreZerosAndTheInitialAccumulator) {
  const auto row_for = [&](OptimizerKind optimizer) {
    TensorSpec table = make_table(2, optimizer);
    table.init_std = 0;
    return fresh(table, {-1});
  };
  EXPECT_THAT(row_for(OptimizerKind::Adagrad), ElementsAre(0, 0, 0.25, 0.25));
  EXPECT_THAT(row_for(OptimizerKind::RowwiseAdagrad), ElementsAre(0, 0, 0.25));
  EXPECT_THAT(row_for(OptimizerKind::SparseAdam), Each(0));
}

TEST_F(Tables, MemoryIsTakenAsRowsAppearAndTheDiskOnlyWhenNeeded) {
  TableSet set({.tensors = {plain}}, {kAmpleBytes, scratch});
  EXPECT_LT(set.counters().memory_bytes, 4096);
  step(set, 0, id_range(0, 10'000));
  const double row_bytes = 10'000 * kDim * sizeof(float);
  EXPECT_NEAR(set.counters().memory_bytes, 1.15 * row_bytes, 0.15 * row_bytes);
  EXPECT_FALSE(std::filesystem::exists(scratch));
}

TEST_F(Tables, RowsInUseStayInMemoryWhileOthersStreamPast) {
  TableSet set({.tensors = {plain}}, {1U << 20U, scratch});
  const std::vector<int64_t> hot = id_range(-1000, 1000);
  step(set, 0, hot);
  for (int64_t round = 0; round < 30; ++round) {
    EXPECT_EQ(misses_in_reading(set, 0, hot), 0) << "round " << round;
    step(set, 0, id_range(round * 1000, 1000));
  }
  EXPECT_EQ(set.counters().hits, 30 * 1000);
  EXPECT_GT(misses_in_reading(set, 0, id_range(0, 1000)), 900);
}

TEST_F(Tables, MemoryMovesToTheTableInUse) {
  TableSet set({.tensors = {plain, plain}}, {1U << 20U, scratch});
  step(set, 0, id_range(0, 10'000));
  const std::vector<int64_t> most_of_the_budget = id_range(0, 3000);
  for (int round = 0; round < 5; ++round) step(set, 1, most_of_the_budget);
  EXPECT_EQ(misses_in_reading(set, 1, most_of_the_budget), 0);
}

TEST_F(Tables, ASnapshotStaysWithinTheBudgetWhileEveryRowChanges) {
  constexpr uint64_t kBudget = 2U << 20U;
  TableSet set({.tensors = {plain}}, {kBudget, scratch});
  const std::vector<int64_t> ids = id_range(0, 20'000);
  step(set, 0, ids);
  const Rows expected = rows_of(*set.snapshot(false));
  const auto snapshot = set.snapshot(false);
  set.keep_version();
  step(set, 0, ids);
  EXPECT_LE(set.counters().memory_bytes, kBudget);
  EXPECT_TRUE(rows_of(*snapshot) == expected);
  EXPECT_EQ(expected.size(), ids.size());
}

TEST_F(Tables, MistakesAreNamed) {
  EXPECT_ERROR(fresh(make_table(4, OptimizerKind::AdamW), {}), UsageError, "AdamW cannot update");
  EXPECT_ERROR(fresh(make_table(0, OptimizerKind::SGD), {}), UsageError, "no columns");
  TableSet set({.tensors = {plain, {.shape = {3}}}}, {kAmpleBytes, scratch});
  EXPECT_ERROR(set.read_rows(1, {}, nullptr), UsageError, "tensor 1 has no rows");
  EXPECT_ERROR(set.write_rows({0, id_range(0, 2), {}}), UsageError, "take 128 floats");
}

TEST(RowSettings, ThoseThatMoveUntouchedRowsAreNamed) {
  for (const char* name : {"weight_decay", "momentum", "nesterov", "amsgrad", "centered"}) {
    Hyperparameters settings;
    set_hyperparameter(settings, name, 0.5);
    EXPECT_EQ(unsupported_for_rows(settings), name);
  }
  EXPECT_EQ(unsupported_for_rows({.lr = 1, .beta1 = 0.9, .lr_decay = 1, .maximize = true}),
            std::nullopt);
}

}  // namespace
}  // namespace shardstep
