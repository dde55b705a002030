#include <algorithm>
#include <random>
#include <set>

#include <fmt/format.h>

#include "storage/checkpoint/job_record.h"
#include "storage/checkpoint/reshard.h"
#include "tests/storage/forgetful_disk.h"
#include "tests/storage/sample.h"

namespace shardstep {
namespace {

namespace fs = std::filesystem;
using ::testing::Contains;
using ::testing::HasSubstr;
using ::testing::IsEmpty;
using Serials = std::set<uint64_t>;

void quietly(const std::string& /*text*/) {}

/// Cuts the power after every operation on the disk, and looks at what would be left.
class PowerCut : public InScratchFolder {
 protected:
  PowerCut() : disk_((fs::create_directory(live()), live())) {}

  fs::path live() const { return root() / "live"; }
  fs::path run_dir() const { return live() / "run"; }
  ForgetfulDisk& disk() { return disk_; }

  /// From now on. `look` gets the folder of a run, as a restart would find it.
  void cut_after_each_operation(const std::function<void(const fs::path&)>& look = nullptr) {
    look_ = look;
    cutting_ = true;
    disk_.after_each_operation([this] { cut(); });
  }

  /// Checkpoints as three servers do, and keeps the newest two.
  void train(uint64_t checkpoints) {
    const std::vector<JobFolder> folders = folders_in(run_dir(), 3, disk_.env());
    for (uint64_t serial = 1; serial <= checkpoints; ++serial) {
      const Sample sample = Sample::make(serial);
      for (uint32_t shard = 0; shard < 3; ++shard) sample.write_part(folders[shard], shard, 3);
      folders[0].mark(sample.name(3));
      promised_.insert(serial);
      promised_.erase(serial - 2);
      if (cutting_) cut();
      for (const JobFolder& folder : folders) {
        folder.mark(sample.name(3));
        folder.prune(std::vector{sample.name(3), Sample::make(serial - 1).name(3)}, serial);
      }
    }
  }

  /// Gives each server the shard of the one before it too, and the record of a job with replicas.
  void replicate(uint64_t checkpoints) {
    const std::vector<JobFolder> folders = folders_in(run_dir(), 3, disk_.env());
    JobRecord record;
    record.job = "job";
    record.replicas = 2;
    record.servers = {"a:1", "b:1", "c:1"};
    for (uint32_t place = 0; place < 3; ++place) {
      for (uint64_t serial = 1; serial <= checkpoints; ++serial)
        Sample::make(serial).write_part(folders[place], (place + 2) % 3, 3);
      record.place = static_cast<int32_t>(place);
      write_record(folders[place], record);
    }
  }

  void withdraw_promises() { promised_.clear(); }
  const std::vector<std::string>& faults() const { return faults_; }
  size_t images() const { return seen_.size(); }

  /// Notes a fault unless all that was promised is whole, and all that may be chosen is too.
  void check(const fs::path& run) {
    const StoredJob job = job_in(run);
    Serials whole;
    for (const StoredCheckpoint& checkpoint : job.checkpoints) {
      if (!checkpoint.complete()) continue;
      try {
        if (Sample::read(checkpoint) == Sample::make(checkpoint.name.serial)) {
          whole.insert(checkpoint.name.serial);
        } else {
          faults_.emplace_back("a checkpoint has wrong values");
        }
      } catch (const DataError& error) {
        faults_.emplace_back(error.what());
      }
    }
    for (const uint64_t serial : promised_) {
      if (!whole.contains(serial)) faults_.push_back(fmt::format("checkpoint {} is lost", serial));
    }
    if (!promised_.empty() && job.newest() != nullptr && !job.newest()->complete()) {
      faults_.emplace_back("a partial checkpoint is chosen");
    }
  }

 private:
  void cut() {
    constexpr int kMixtures = 4;
    for (int kind = 0; kind < 2 + kMixtures; ++kind) {
      const ForgetfulDisk::Image image =
          disk_.crash([&] { return kind < 2 ? kind == 1 : random_() % 2 == 1; });
      std::string summary = std::to_string(promised_.empty() ? 0 : *promised_.rbegin());
      for (const auto& [path, bytes] : image)
        summary += fmt::format(" {} {}", path.string(), bytes.size());
      if (!seen_.insert(summary).second) continue;
      ForgetfulDisk::write_image(image, root() / "image");
      check(root() / "image/run");
      if (look_) look_(root() / "image/run");
    }
  }

  ForgetfulDisk disk_;
  bool cutting_ = false;
  std::function<void(const fs::path&)> look_;
  std::mt19937 random_{1};
  Serials promised_;
  std::set<std::string> seen_;
  std::vector<std::string> faults_;
};

TEST_F(PowerCut, WhileSavingMarkingAndPruningLosesNothing) {
  cut_after_each_operation();
  train(4);
  EXPECT_THAT(faults(), IsEmpty());
  EXPECT_GT(images(), 100);
  EXPECT_EQ(job_in(run_dir()).checkpoints.size(), 2);
}

TEST_F(PowerCut, ShowsAMissingSyncOfAPart) {
  disk().ignore_syncs([](const fs::path& path) { return path.extension() == ".partial"; });
  cut_after_each_operation();
  train(1);
  EXPECT_THAT(faults(), Contains(HasSubstr("the file is empty")));
}

TEST_F(PowerCut, ShowsAMissingSyncOfAJobsFolder) {
  disk().ignore_syncs(
      [&](const fs::path& path) { return path == folders_in(run_dir(), 2)[1].path(); });
  cut_after_each_operation();
  train(1);
  EXPECT_THAT(faults(), Contains("a partial checkpoint is chosen"));
}

TEST_F(PowerCut, ShowsAMissingSyncOfANewFolder) {
  disk().ignore_syncs([&](const fs::path& path) { return path == live(); });
  cut_after_each_operation();
  train(1);
  EXPECT_THAT(faults(), Contains("checkpoint 1 is lost"));
}

TEST_F(PowerCut, WhileRemovingLeavesAFolderWholeOrGone) {
  train(2);
  withdraw_promises();
  const JobFolder folder = folders_in(run_dir(), 1, disk().env())[0];
  std::set<size_t> sizes;
  cut_after_each_operation([&](const fs::path& run) {
    const JobFolder left = folders_in(run, 1)[0];
    sizes.insert(left.list().marks.size() + left.list().parts.size());
    left.remove();
    EXPECT_TRUE(!exists(run / "server-0/jobs") || is_empty(run / "server-0/jobs"));
  });
  ASSERT_TRUE(folder.remove());
  EXPECT_EQ(sizes, (std::set<size_t>{0, 4}));
  EXPECT_THAT(faults(), IsEmpty());
  for (const auto& [path, bytes] : disk().crash([] { return false; })) {
    EXPECT_NE(live() / path.parent_path(), folder.path());
  }
}

class PowerCutWhileResharding : public PowerCut, public ::testing::WithParamInterface<uint32_t> {};

TEST_P(PowerCutWhileResharding, LosesNothingAndTheNextRunTidiesUp) {
  train(2);
  size_t turn = 0;
  cut_after_each_operation([&](const fs::path& run) {
    // The next run may go on, go back, or want yet another number.
    const uint32_t shards = std::array{GetParam(), 3U, 1U}[turn++ % 3];
    const ForgetfulDisk unsynced(run);
    reshard_in_place(run, "job", shards, quietly, unsynced.env());
    check(run);
    const StoredJob job = job_in(run);
    EXPECT_EQ(job.checkpoints.size(), 2);
    for (const StoredCheckpoint& checkpoint : job.checkpoints) {
      EXPECT_EQ(checkpoint.name.shards, shards);
    }
    EXPECT_FALSE(reshard_in_place(run, "job", shards, quietly));
  });
  ASSERT_TRUE(reshard_in_place(run_dir(), "job", GetParam(), quietly, disk().env()));
  EXPECT_THAT(faults(), IsEmpty());
  EXPECT_GT(turn, 50);
}

TEST_P(PowerCutWhileResharding, LeavesAJobWithReplicasNoRecordOfItsOldServers) {
  train(2);
  replicate(2);
  size_t turn = 0;
  cut_after_each_operation([&](const fs::path& run) {
    const uint32_t shards = std::array{GetParam(), 3U, 1U}[turn++ % 3];
    const ForgetfulDisk unsynced(run);
    reshard_in_place(run, "job", shards, quietly, unsynced.env());
    check(run);
    const StoredJob job = job_in(run);
    for (const StoredCheckpoint& checkpoint : job.checkpoints) {
      EXPECT_EQ(checkpoint.name.shards, shards);
      EXPECT_NO_THROW(CheckpointReader{checkpoint});
    }
    for (const JobFolder& folder : job.folders) EXPECT_TRUE(shards == 3 || !find_record(folder));
  });
  ASSERT_TRUE(reshard_in_place(run_dir(), "job", GetParam(), quietly, disk().env()));
  EXPECT_THAT(faults(), IsEmpty());
  EXPECT_GT(turn, 50);
  for (const JobFolder& folder : folders_in(run_dir(), 4)) EXPECT_FALSE(find_record(folder));
}

INSTANTIATE_TEST_SUITE_P(FromThreeShards, PowerCutWhileResharding, ::testing::Values(2, 4));

}  // namespace
}  // namespace shardstep
