// Random calls on a TableSet, against the same calls on a std::map.

#include <algorithm>
#include <future>
#include <limits>
#include <optional>
#include <random>

#include "server/embedding/row_kernels.h"
#include "tests/tables/support.h"

namespace shardstep {
namespace {

const Hyperparameters kSettings{
    .lr = 0.1, .beta1 = 0.9, .beta2 = 0.99, .eps = 1e-8, .lr_decay = 0.01};

JobSpec mixed_spec() {
  return {.tensors = {make_table(16, OptimizerKind::Adagrad, 1),
                      {.name = "dense", .shape = {3}},
                      make_table(1, OptimizerKind::SGD, 2),
                      make_table(5, OptimizerKind::RowwiseAdagrad, 3),
                      make_table(100, OptimizerKind::SparseAdam, 4)}};
}

class TableModel : public WithScratch, public ::testing::WithParamInterface<uint64_t> {
 protected:
  size_t below(size_t limit) { return random() % limit; }

  /// Mostly from a few thousand ids that include both ends of the range.
  std::vector<int64_t> draw_ids(bool distinct) {
    constexpr std::array kOrigins{int64_t{0}, std::numeric_limits<int64_t>::min(),
                                  int64_t{1} << 32U};
    std::vector<int64_t> ids(below(8) == 0 ? below(1500) : below(40));
    for (int64_t& id : ids) {
      const uint64_t origin = kOrigins[below(kOrigins.size())];
      const uint64_t offset = below(1 + below(500));
      id = static_cast<int64_t>(below(2) == 0 ? origin + offset : origin - offset);
      if (below(50) == 0) id = static_cast<int64_t>(random());
    }
    if (distinct) {
      std::sort(ids.begin(), ids.end());
      ids.erase(std::unique(ids.begin(), ids.end()), ids.end());
      std::shuffle(ids.begin(), ids.end(), random);
    }
    return ids;
  }

  std::vector<float> draw_values(size_t count) {
    std::vector<float> values(count);
    for (float& value : values) value = static_cast<float>(below(1000)) / 999;
    return values;
  }

  std::vector<float> row_in(const Rows& from, uint32_t tensor, int64_t id) const {
    if (const auto found = from.find({tensor, id}); found != from.end()) return found->second;
    const TensorSpec& table = spec.tensors[tensor];
    const bool adam = table.row_optimizer == OptimizerKind::SparseAdam;
    std::vector<float> row(row_width(table), adam ? 0 : table.initial_accumulator);
    row_kernels::noise(table.seed, id, table.init_std, row.data(), row_dim(table));
    return row;
  }

  std::vector<float> gather(const Rows& from, uint32_t tensor, const std::vector<int64_t>& ids,
                            size_t floats) const {
    std::vector<float> values;
    for (const int64_t id : ids) {
      std::copy_n(row_in(from, tensor, id).begin(), floats, std::back_inserter(values));
    }
    return values;
  }

  void read(uint32_t tensor) {
    const std::vector<int64_t> ids = draw_ids(false);
    const size_t dim = row_dim(spec.tensors[tensor]);
    const size_t width = row_width(spec.tensors[tensor]);
    std::vector<float> out(ids.size() * dim);
    if (below(2) == 0) {
      set->read_weights(tensor, ids, out.data());
      ASSERT_EQ(out, gather(rows, tensor, ids, dim));
    } else {
      out.resize(ids.size() * width);
      set->read_rows(tensor, ids, out.data());
      ASSERT_EQ(out, gather(rows, tensor, ids, width));
    }
  }

  void write(uint32_t tensor) {
    const std::vector<int64_t> ids = draw_ids(true);
    const size_t width = row_width(spec.tensors[tensor]);
    const std::vector<float> values = draw_values(ids.size() * width);
    set->write_rows({tensor, ids, values});
    for (size_t i = 0; i < ids.size(); ++i) {
      rows[{tensor, ids[i]}].assign(&values[i * width], &values[i * width] + width);
    }
  }

  void step(uint32_t tensor) {
    const std::vector<int64_t> ids = draw_ids(true);
    const size_t dim = row_dim(spec.tensors[tensor]);
    const std::vector<float> gradients = draw_values(ids.size() * dim);
    const uint64_t count = 1 + below(100);
    std::vector<float> out(gradients.size());
    set->step(tensor, kSettings, count, ids, gradients.data(), out.data());
    const RowRule rule = make_row_rule(spec.tensors[tensor].row_optimizer, kSettings, count);
    for (size_t i = 0; i < ids.size(); ++i) {
      std::vector<float> row = row_in(rows, tensor, ids[i]);
      row_kernels::step(rule, &gradients[i * dim], row.data(), dim);
      rows[{tensor, ids[i]}] = row;
    }
    ASSERT_EQ(out, gather(rows, tensor, ids, dim));
  }

  void act() {
    const uint32_t tensor = std::array{0, 2, 3, 4}[below(4)];
    const size_t choice = below(100);
    if (choice < 30) {
      read(tensor);
    } else if (choice < 45) {
      write(tensor);
    } else if (choice < 92) {
      step(tensor);
    } else if (choice < 96) {
      set->keep_version();
      kept = rows;
    } else {
      ASSERT_TRUE(rows_of(*set->snapshot(true)) == kept.value_or(rows));
    }
    ASSERT_EQ(set->counters().rows, rows.size());
  }

  void act(int times) {
    for (int i = 0; i < times && !HasFailure(); ++i) act();
  }

  const JobSpec spec = mixed_spec();
  std::optional<TableSet> set{std::in_place, spec, TableSet::Options{GetParam(), scratch}};
  // Each repeat of the suite with --gtest_shuffle takes another path.
  std::mt19937_64 random{GetParam() + (::testing::GTEST_FLAG(shuffle)
                                           ? ::testing::UnitTest::GetInstance()->random_seed()
                                           : 0)};
  Rows rows;
  std::optional<Rows> kept;
};

TEST_P(TableModel, GivesTheBitsOfAPlainMapWithinItsBudget) {
  for (int i = 0; i < 1000 && !HasFailure(); ++i) {
    act();
    // Empty indexes take a few bytes.
    ASSERT_LE(set->counters().memory_bytes, std::max<uint64_t>(GetParam(), 2048));
  }
  EXPECT_TRUE(rows_of(*set->snapshot(false)) == rows);
  EXPECT_EQ(set->counters().misses > 0, GetParam() != kAmpleBytes);
}

TEST_P(TableModel, ASnapshotIsReadOnAnotherThreadWhileTheRowsChange) {
  for (int round = 0; round < 10 && !HasFailure(); ++round) {
    act(20);
    const bool of_kept = round % 2 == 0;
    const Rows expected = of_kept && kept ? *kept : rows;
    std::unique_ptr<RowSnapshot> snapshot = set->snapshot(of_kept);
    act(round % 3 * 15);
    auto reader = std::async(std::launch::async, [&] {
      const auto own = std::move(snapshot);
      return rows_of(*own) == expected && rows_of(*own) == expected;
    });
    act(40);
    EXPECT_TRUE(reader.get()) << "round " << round;
  }
}

TEST_P(TableModel, ASnapshotOutlivesItsSet) {
  act(100);
  set->keep_version();
  kept = rows;
  const Rows expected = rows;
  for (int i = 0; i < 30; ++i) step(0);
  auto snapshot = set->snapshot(true);
  act(100);
  set.reset();
  EXPECT_TRUE(rows_of(*snapshot) == expected);
  snapshot.reset();
  EXPECT_FALSE(std::filesystem::exists(scratch));
}

INSTANTIATE_TEST_SUITE_P(Bytes, TableModel, ::testing::Values(0, 40'000, 600'000, kAmpleBytes),
                         ::testing::PrintToStringParamName());

}  // namespace
}  // namespace shardstep
