#include <sys/resource.h>

#include <csignal>
#include <fstream>
#include <optional>

#include "storage/files/errors.h"
#include "tests/tables/support.h"

namespace shardstep {
namespace {

namespace fs = std::filesystem;

/// While it lives, writes that would make a file longer than `bytes` fail.
class FileSizeLimit {
 public:
  explicit FileSizeLimit(rlim_t bytes) : handler_(std::signal(SIGXFSZ, SIG_IGN)) {
    getrlimit(RLIMIT_FSIZE, &before_);
    const rlimit limit{bytes, before_.rlim_max};
    setrlimit(RLIMIT_FSIZE, &limit);
  }
  ~FileSizeLimit() {
    setrlimit(RLIMIT_FSIZE, &before_);
    std::signal(SIGXFSZ, handler_);
  }

 private:
  void (*handler_)(int);
  rlimit before_{};
};

class TableDisk : public WithScratch {
 protected:
  static constexpr int64_t kDim = 1024;
  /// Enough to fill eight memtables.
  static constexpr size_t kManyRows = 32'000;

  /// Each row is its id, plus `offset`, throughout.
  static void write(TableSet& set, size_t rows, float offset = 0) {
    for (size_t first = 0; first < rows; first += 100) {
      const std::vector<int64_t> ids = id_range(static_cast<int64_t>(first), 100);
      std::vector<float> values;
      for (const int64_t id : ids) {
        values.insert(values.end(), kDim, static_cast<float>(id) + offset);
      }
      set.write_rows({0, ids, values});
    }
  }

  static void expect_written(RowSnapshot& snapshot, size_t rows, float offset = 0) {
    int64_t next = 0;
    snapshot.read_all([&](const RowSpan& span) {
      for (size_t i = 0; i < span.ids.size(); ++i, ++next) {
        ASSERT_EQ(span.ids[i], next);
        ASSERT_EQ(span.values[i * kDim + next % kDim], static_cast<float>(next) + offset);
      }
    });
    EXPECT_EQ(next, rows);
  }

  const JobSpec spec{.tensors = {make_table(kDim, OptimizerKind::SGD)}};
  const TableSet::Options options{1U << 20U, scratch};
};

TEST_F(TableDisk, WhatAKilledServerLeftIsRemoved) {
  fs::create_directories(scratch / "old");
  std::ofstream(scratch / "old" / "CURRENT") << "damaged";
  TableSet set(spec, options);
  EXPECT_FALSE(fs::exists(scratch / "old"));
  write(set, 1000);
  EXPECT_TRUE(fs::exists(scratch));
  expect_written(*set.snapshot(false), 1000);
}

TEST_F(TableDisk, ANewSetLeavesTheRowsOfAnOldSnapshotAlone) {
  std::optional<TableSet> set(std::in_place, spec, options);
  write(*set, 1000);
  auto snapshot = set->snapshot(false);
  set.emplace(spec, options);
  write(*set, 2000, 0.5F);
  EXPECT_EQ(std::distance(fs::directory_iterator(scratch), {}), 2);
  expect_written(*snapshot, 1000);
  snapshot.reset();
  expect_written(*set->snapshot(false), 2000, 0.5F);
  set.reset();
  EXPECT_FALSE(fs::exists(scratch));
}

TEST_F(TableDisk, AnUndoLogLargerThanMemoryLastsThroughCompactions) {
  TableSet set(spec, options);
  write(set, kManyRows / 2);
  set.keep_version();
  write(set, kManyRows, 0.5F);
  const auto kept = set.snapshot(true);
  write(set, kManyRows, 0.25F);
  expect_written(*set.snapshot(true), kManyRows / 2);
  expect_written(*kept, kManyRows / 2);
}

TEST_F(TableDisk, AFolderThatCannotBeMadeIsNamedAndLosesNoRow) {
  std::ofstream(scratch) << "a file";
  TableSet set(spec, {options.memory_bytes, scratch / "rows"});
  write(set, 100);
  set.keep_version();
  EXPECT_ERROR(write(set, 1000, 0.5F), IoError, (scratch / "rows").string());
  expect_written(*set.snapshot(true), 100);
}

TEST_F(TableDisk, AfterAFailedWriteSnapshotsStillHaveEveryRow) {
  constexpr size_t kKeptRows = 500;
  TableSet set(spec, options);
  write(set, kKeptRows);
  set.keep_version();
  const auto earlier = set.snapshot(false);
  {
    const FileSizeLimit limit(1U << 20U);
    EXPECT_ERROR(write(set, kManyRows, 0.5F), IoError, "cannot write table rows");
  }
  std::vector<float> weights(kDim);
  EXPECT_ERROR(set.read_weights(0, id_range(0, 1), weights.data()), IoError, "cannot write");
  ASSERT_GT(set.counters().rows, kKeptRows);
  expect_written(*set.snapshot(false), set.counters().rows, 0.5F);
  expect_written(*set.snapshot(true), kKeptRows);
  expect_written(*earlier, kKeptRows);
}

TEST_F(TableDisk, DamagedFilesAreAnErrorAndNeverFreshRows) {
  TableSet set(spec, options);
  write(set, kManyRows / 2);  // Too few for a compaction to replace the files.
  int damaged = 0;
  for (const auto& entry : fs::recursive_directory_iterator(scratch)) {
    if (entry.path().extension() != ".sst") continue;
    std::fstream file(entry.path(), std::ios::in | std::ios::out | std::ios::binary);
    damaged += file.seekp(100'000).write("damage", 6).flush().good() ? 1 : 0;
  }
  ASSERT_GT(damaged, 0);
  EXPECT_ERROR(set.snapshot(false)->read_all([](const RowSpan&) {}), DamageError, "cannot read");
  std::vector<float> weights(1000 * kDim);
  EXPECT_ERROR(set.read_weights(0, id_range(0, 1000), weights.data()), DataError, "cannot read");
}

}  // namespace
}  // namespace shardstep
