#include <cmath>
#include <fstream>

#include "storage/checkpoint/checkpoint.h"
#include "tests/storage/forgetful_disk.h"
#include "tests/storage/sample.h"

namespace shardstep {
namespace {

using ::testing::ElementsAre;
using ::testing::IsEmpty;
using Parts = InScratchFolder;
// A test's own Run() hides the struct.
using Elements = Run;

TEST_F(Parts, GiveBackAllThatWasWritten) {
  Sample sample = Sample::make(1, 700'000);
  sample.header.progress.states.push_back({.name = "empty"});
  sample.header.progress.states.push_back({.name = "long", .value = sample.arrays[{0, 0}]});
  for (int64_t id = 100; id < 40'000; ++id) sample.rows[{3, id}] = {1, static_cast<float>(id), 3};
  for (const uint32_t shards : {1, 3}) {
    sample.save(folders_in(root(), shards));
    EXPECT_TRUE(Sample::read(*job_in(root()).find(sample.name(shards))) == sample);
  }
}

TEST_F(Parts, KeepAnyDoubleAndAnyName) {
  const std::string job = "../\xff\x1b[2J\xc3\xa9";
  Sample sample = Sample::make(1, 1, job);
  sample.header.spec.tensors[0].name = std::string("\0\x80/", 3);
  sample.header.progress.groups = {
      {.lr = 5e-324, .weight_decay = -0.0, .momentum = INFINITY, .dampening = -INFINITY},
      {.lr = std::nextafter(0.1, 1), .eps = 1.7976931348623157e308}};
  sample.save(folders_in(root(), 1, nullptr, job));

  const Sample read = Sample::read(job_in(root(), job).checkpoints.at(0));
  EXPECT_TRUE(read == sample);
  EXPECT_TRUE(std::signbit(read.header.progress.groups[0].weight_decay));
  EXPECT_THAT(files_in(root() / "server-0/jobs"),
              ElementsAre(::testing::MatchesRegex("[0-9a-f]{32}")));
  EXPECT_EQ(JobFolder::all_in(root() / "server-0").at(0).job_name(), job);
}

TEST_F(Parts, ThatAreNotFinishedLeaveNothing) {
  const JobFolder folder(root(), "job");
  {
    PartHeader header = Sample::make(1).header;
    header.name.shards = 2;
    PartWriter writer(folder, header);
    const Bytes block = BytePool().take_zeroed(4096 * sizeof(float));
    writer.add(Elements{0, kWeights, 0, block});
    EXPECT_ERROR(writer.add(Elements{0, kWeights, 0, block}), DataError, "out of order");
    EXPECT_ERROR(writer.add(Elements{0, kWeights, 4096, block}), DataError, "has no run");
    int64_t id = 0;
    while (shard_of_row(id, 2) == 0) ++id;
    const std::vector<float> row(3);
    EXPECT_ERROR(writer.add(RowSpan{3, {&id, 1}, row}), DataError, "on this shard");
  }
  EXPECT_THAT(files_in(folder.path()), IsEmpty());
}

TEST_F(Parts, StayReadableOncePruned) {
  const Sample sample = Sample::make(1);
  const std::vector<JobFolder> folders = folders_in(root(), 1);
  sample.save(folders);
  const PartReader reader(folders[0], sample.name(1), 0);
  ASSERT_TRUE(folders[0].remove());
  EXPECT_FALSE(folders[0].remove());
  const Bytes data = reader.runs(0, 1)().value().data;
  EXPECT_TRUE(std::string(data.at<char>(), data.size()) == sample.arrays.at({0, 1}));
}

TEST_F(Parts, ArePrunedUpToTheNewestSerialOnly) {
  const std::vector<JobFolder> folders = folders_in(root(), 1);
  const JobFolder& folder = folders[0];
  for (const uint64_t serial : {1, 2, 3, 5}) Sample::make(serial).save(folders);
  for (const uint64_t serial : {4, 6}) std::ofstream(folder.partial_path({serial, 0, 1}, 0)) << "x";
  std::ofstream(folder.path() / "1-notes.txt") << "mine";

  folder.prune(std::vector<CheckpointName>{{2, 200, 1}}, 4);
  EXPECT_THAT(files_in(folder.path()),
              ElementsAre("00000002-step-200.of-1.done", "00000002-step-200.shard-0-of-1.sst",
                          "00000005-step-500.of-1.done", "00000005-step-500.shard-0-of-1.sst",
                          "00000006-step-0.shard-0-of-1.sst.partial", "1-notes.txt"));
  EXPECT_THAT(folder.list().marks,
              ElementsAre(CheckpointName{5, 500, 1}, CheckpointName{2, 200, 1}));
}

TEST_F(Parts, FailLoudlyOnAFullDiskAndAreSavedOnceThereIsRoom) {
  ForgetfulDisk disk(root());
  const std::vector<JobFolder> folders = folders_in(root(), 1, disk.env());
  const Sample older = Sample::make(1, 50'000);
  const Sample newer = Sample::make(2, 50'000);
  older.save(folders);
  const std::vector<std::string> before = files_in(folders[0].path());
  const uint64_t size = folders[0].list().parts.at(0).bytes;

  for (uint64_t tenths = 0; tenths <= 10; ++tenths) {
    disk.set_free_bytes((size - 100) * tenths / 10);
    EXPECT_ERROR(newer.save(folders), DataError, "shard-0-of-1.sst\": No space left on device.");
    EXPECT_EQ(files_in(folders[0].path()), before);
  }
  EXPECT_TRUE(Sample::read(*job_in(root()).newest()) == older);
  disk.set_free_bytes(2 * size);
  newer.save(folders);
  EXPECT_TRUE(Sample::read(*job_in(root()).newest()) == newer);
}

TEST_F(Parts, AreFoundByJob) {
  Sample::make(1).save(folders_in(root(), 2));
  Sample::make(2).save(folders_in(root(), 2));
  Sample::make(3).write_part(folders_in(root(), 2)[0], 0, 2);
  const uint64_t size =
      Sample::make(1, 9, "a").write_part(folders_in(root(), 1, nullptr, "a")[0], 0, 2);

  std::map<std::string, StoredJob> jobs;
  for (const StoredJob& job : find_jobs(find_data_dirs(std::vector{root(), root() / "server-1"})))
    jobs.emplace(job.shown_name(), job);
  ASSERT_EQ(jobs.size(), 2);
  EXPECT_EQ(jobs.at("a").newest(), nullptr);
  EXPECT_EQ(jobs.at("a").checkpoints.at(0).bytes(), size);
  EXPECT_EQ(jobs.at("job").checkpoints.size(), 3);
  const StoredCheckpoint& newest = *jobs.at("job").newest();
  EXPECT_EQ(newest.name, (CheckpointName{2, 200, 2}));
  EXPECT_EQ(newest.parts.size(), 2);
  EXPECT_EQ(newest.read_headers().time_ms, 1'700'000'000'002);
}

}  // namespace
}  // namespace shardstep
