#include "storage/checkpoint/reshard.h"

#include "storage/files/data_dir.h"
#include "tests/storage/forgetful_disk.h"
#include "tests/storage/sample.h"

namespace shardstep {
namespace {

namespace fs = std::filesystem;
using ::testing::Contains;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::IsEmpty;

class Resharding : public InScratchFolder {
 protected:
  /// Returns what it says.
  std::vector<std::string> reshard(uint32_t shards) const {
    std::vector<std::string> said;
    reshard_for_run(root(), "job", shards, [&](const std::string& text) { said.push_back(text); });
    return said;
  }

  std::vector<CheckpointName> complete(const std::string& job = "job") const {
    std::vector<CheckpointName> names;
    for (const StoredCheckpoint& checkpoint : job_in(root(), job).checkpoints) {
      if (checkpoint.complete()) names.push_back(checkpoint.name);
    }
    return names;
  }

  Sample newest() const { return Sample::read(*job_in(root()).newest()); }
};

TEST_F(Resharding, KeepsEveryBitWhateverTheCount) {
  Sample sample = Sample::make(1, 100'000);
  for (int64_t id = 100; id < 40'000; ++id) sample.rows[{3, id}] = {1, static_cast<float>(id), 3};
  sample.save(folders_in(root(), 3));
  for (const uint32_t shards : {1, 5, 40, 2}) {
    EXPECT_THAT(reshard(shards), ElementsAre(HasSubstr("resharding job \"job\" at step 100")));
    EXPECT_THAT(complete(), ElementsAre(sample.name(shards)));
    EXPECT_TRUE(newest() == sample);
  }
  EXPECT_THAT(files_in(root() / "server-2/jobs"), IsEmpty());
  EXPECT_EQ(files_in(folders_in(root(), 2)[1].path()).size(), 2);
}

TEST_F(Resharding, CoversTheJobsOfOneRunAndNoOthers) {
  for (const char* job : {"job/generator", "jobs"}) {
    Sample::make(1, 9, job).save(folders_in(root(), 2, nullptr, job));
  }
  reshard(1);
  EXPECT_THAT(complete("job/generator"), ElementsAre(CheckpointName{1, 100, 1}));
  EXPECT_THAT(complete("jobs"), ElementsAre(CheckpointName{1, 100, 2}));
}

TEST_F(Resharding, TouchesNothingIfThereIsNothingToDo) {
  reshard_for_run(root() / "absent", "job", 2, nullptr);
  EXPECT_THAT(files_in(root()), IsEmpty());
  Sample::make(1).save(folders_in(root(), 2));
  const DataDir server(root() / "server-1");
  EXPECT_THAT(reshard(2), IsEmpty());
  EXPECT_ERROR(reshard(1), UnavailableError, "another server is using");
  EXPECT_THAT(complete(), ElementsAre(CheckpointName{1, 100, 2}));
}

TEST_F(Resharding, FallsBackFromDamageAndSaysSo) {
  const std::vector<JobFolder> folders = folders_in(root(), 2);
  const Sample newer = Sample::make(2);
  newer.save(folders);
  flip_bit_in(folders[0].part_path(newer.name(2), 0), newer.arrays.at({2, kWeights}));
  EXPECT_ERROR(reshard(1), DataError, "is damaged in tensor \"count\"");
  EXPECT_THAT(complete(), ElementsAre(newer.name(2)));

  Sample::make(1).save(folders);
  EXPECT_THAT(reshard(1), Contains(HasSubstr("is damaged in tensor \"count\"")));
  EXPECT_TRUE(newest() == Sample::make(1));
  EXPECT_EQ(job_in(root()).find(newer.name(2))->parts.size(), 2);
  EXPECT_THAT(reshard(1), IsEmpty());
}

TEST_F(Resharding, RefusesAMissingFolder) {
  Sample::make(1).save(folders_in(root(), 3));
  fs::rename(root() / "server-2", root() / "away");
  EXPECT_ERROR(reshard(2), DataError, "lacks shard 2 of 3");
  fs::rename(root() / "away", root() / "server-2");
  EXPECT_TRUE(newest() == Sample::make(1));
}

TEST_F(Resharding, KeepsTheOriginalOnAFullDisk) {
  const Sample sample = Sample::make(1, 100'000);
  sample.save(folders_in(root(), 3));
  ForgetfulDisk disk(root());
  disk.set_free_bytes(900'000);
  EXPECT_ERROR(reshard_in_place(
                   root(), "job", 2, [](const auto&) {}, disk.env()),
               DataError, "No space left on device");
  EXPECT_THAT(complete(), ElementsAre(sample.name(3)));
  reshard(2);
  EXPECT_TRUE(newest() == sample);
}

TEST_F(Resharding, KeepsTheOriginalIfTheCopyReadsBackWrong) {
  const Sample sample = Sample::make(1);
  sample.save(folders_in(root(), 3));
  ForgetfulDisk disk(root());
  const fs::path copy = folders_in(root(), 1)[0].part_path(sample.name(1), 0);
  bool flipped = false;
  disk.after_each_operation([&] {
    if (exists(copy) && !std::exchange(flipped, true))
      flip_bit_in(copy, sample.arrays.at({2, kWeights}));
  });
  EXPECT_ERROR(reshard_in_place(
                   root(), "job", 1, [](const auto&) {}, disk.env()),
               DataError, "shard-0-of-1.sst\" is damaged");
  EXPECT_THAT(complete(), ElementsAre(sample.name(3)));
}

TEST_F(Resharding, FillsInStateThatAnAsynchronousShardHadNotMadeYet) {
  Sample ahead = Sample::make(1, 2 * 4096);
  ahead.header.spec.mode = wire::Mode::Async;
  Sample behind = ahead;
  behind.header.index.steps[0] = behind.header.index.arrays[0] = 0;
  for (const int array : {0, 1}) {
    behind.arrays.erase({0, array});
    std::fill_n(ahead.arrays[{0, array}].begin(), 4096 * sizeof(float), 0);
  }
  const std::vector<JobFolder> folders = folders_in(root(), 2);
  behind.write_part(folders[0], 0, 2);
  ahead.write_part(folders[1], 1, 2);
  folders[0].mark(ahead.name(2));
  reshard(1);
  EXPECT_TRUE(newest() == ahead);
}

}  // namespace
}  // namespace shardstep
