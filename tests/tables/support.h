#pragma once

#include <filesystem>
#include <map>
#include <numeric>
#include <vector>

#include "common/os/posix.h"
#include "server/embedding/table_set.h"
#include "tests/support.h"

namespace shardstep {

/// Stored rows by tensor and id.
using Rows = std::map<std::pair<uint32_t, int64_t>, std::vector<float>>;

constexpr uint64_t kAmpleBytes = uint64_t{1} << 40U;

inline TensorSpec make_table(int64_t dim, OptimizerKind optimizer, uint64_t seed = 1) {
  return {.name = "table",
          .shape = {dim},
          .kind = TensorKind::Table,
          .row_optimizer = optimizer,
          .initial_accumulator = 0.25F,
          .seed = seed,
          .init_std = 0.5F};
}

inline std::vector<int64_t> id_range(int64_t first, size_t count) {
  std::vector<int64_t> ids(count);
  std::iota(ids.begin(), ids.end(), first);
  return ids;
}

inline Rows rows_of(RowSnapshot& snapshot) {
  Rows rows;
  snapshot.read_all([&](const RowSpan& span) {
    const size_t width = span.values.size() / span.ids.size();
    for (size_t i = 0; i < span.ids.size(); ++i) {
      const std::pair key(span.tensor, span.ids[i]);
      EXPECT_TRUE(rows.empty() || rows.rbegin()->first < key) << "out of order: " << key.second;
      const auto row = span.values.subspan(i * width, width);
      rows[key].assign(row.begin(), row.end());
    }
  });
  return rows;
}

class WithScratch : public ::testing::Test {
 protected:
  ~WithScratch() override { std::filesystem::remove_all(scratch); }

  const std::filesystem::path scratch =
      ::testing::TempDir() + "shardstep-rows-" + std::to_string(random_id());
};

}  // namespace shardstep
