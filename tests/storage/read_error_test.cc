// A read that fails is never taken for damage, and costs no checkpoint.

#include <algorithm>

#include <rocksdb/file_system.h>

#include "storage/checkpoint/reshard.h"
#include "storage/checkpoint/verify.h"
#include "storage/files/data_dir.h"
#include "tests/storage/sample.h"

namespace shardstep {
namespace {

namespace fs = std::filesystem;

/// The real files. Counts opens, reads, listings and looks at a size, and fails one of them.
class FlakyFiles : public rocksdb::FileSystemWrapper {
 public:
  using Status = rocksdb::IOStatus;
  using Options = const rocksdb::IOOptions&;
  using Context = rocksdb::IODebugContext*;

  FlakyFiles() : FileSystemWrapper(Default()) {}
  const char* Name() const override { return "FlakyFiles"; }

  Status NewRandomAccessFile(const std::string& path, const rocksdb::FileOptions& options,
                             std::unique_ptr<rocksdb::FSRandomAccessFile>* file,
                             Context context) override {
    Status status = next();
    if (status.ok()) status = target()->NewRandomAccessFile(path, options, file, context);
    if (status.ok()) *file = std::make_unique<File>(std::move(*file), *this);
    return status;
  }
  Status GetChildren(const std::string& path, Options options, std::vector<std::string>* names,
                     Context context) override {
    const Status status = next();
    return status.ok() ? target()->GetChildren(path, options, names, context) : status;
  }
  Status GetFileSize(const std::string& path, Options options, uint64_t* size,
                     Context context) override {
    const Status status = next();
    return status.ok() ? target()->GetFileSize(path, options, size, context) : status;
  }

  void fail_after(int64_t reads) { reads_left_ = reads; }
  bool has_failed() const { return reads_left_ < 0; }

 private:
  struct File : rocksdb::FSRandomAccessFileOwnerWrapper {
    File(std::unique_ptr<rocksdb::FSRandomAccessFile> file, FlakyFiles& owner)
        : FSRandomAccessFileOwnerWrapper(std::move(file)), files(owner) {}
    Status Read(uint64_t offset, size_t size, Options options, rocksdb::Slice* result,
                char* scratch, Context context) const override {
      const Status status = files.next();
      return status.ok() ? target()->Read(offset, size, options, result, scratch, context) : status;
    }
    FlakyFiles& files;
  };

  Status next() {
    return reads_left_-- == 0 ? Status::IOError("Input/output error") : Status::OK();
  }

  int64_t reads_left_ = -1;
};

class ReadErrors : public InScratchFolder {
 protected:
  const std::shared_ptr<FlakyFiles> files = std::make_shared<FlakyFiles>();
  const std::unique_ptr<rocksdb::Env> env = rocksdb::NewCompositeEnv(files);
};

TEST_F(ReadErrors, NoneIsReportedAsDamage) {
  Sample::make(1).save(folders_in(root(), 2));
  const StoredJob job(folders_in(root(), 2, env.get()));
  int reported = 0;
  for (int64_t reads = 0; reads == 0 || files->has_failed(); ++reads) {
    files->fail_after(reads);
    for (const Fault& fault : find_faults(job.checkpoints.at(0))) {
      EXPECT_TRUE(fault.unreadable) << fault.text;
      EXPECT_THAT(fault.text, ::testing::EndsWith(".sst\": Input/output error."));
      ++reported;
    }
  }
  EXPECT_GT(reported, 20);
}

TEST_F(ReadErrors, NoneMakesAReshardDropACheckpoint) {
  const std::vector<Sample> samples = {Sample::make(2, 3), Sample::make(1, 3)};
  for (const Sample& sample : samples) sample.save(folders_in(root(), 1));
  // Each attempt begins with what the one before it left, and gets one read further.
  int stopped = 0;
  for (int64_t reads = 0; reads == 0 || files->has_failed(); ++reads) {
    files->fail_after(reads);
    try {
      reshard_in_place(
          root(), "job", 2, [](const auto&) {}, env.get());
    } catch (const DataError& error) {
      EXPECT_THAT(error.what(), ::testing::HasSubstr("Input/output error"));
      ++stopped;
    }
    const StoredJob job = job_in(root());
    for (const Sample& sample : samples) {
      const StoredCheckpoint* kept = job.newest(sample.header.name.step);
      ASSERT_TRUE(kept != nullptr && Sample::read(*kept) == sample) << reads;
    }
  }
  EXPECT_GT(stopped, 50);
  EXPECT_EQ(job_in(root()).newest()->name.shards, 2);
}

TEST_F(ReadErrors, ALinkThatLeadsNowhereIsNotAMissingFile) {
  const JobFolder folder = folders_in(root(), 1).at(0);
  const Sample sample = Sample::make(1);
  sample.save({folder});
  const auto unplug = [&](const fs::path& path) {
    fs::remove_all(path);
    fs::create_symlink(root() / "unmounted", path);
  };
  unplug(folder.part_path(sample.name(1), 0));
  EXPECT_ERROR(CheckpointReader{*job_in(root()).newest()}, IoError, "No such file");
  for (const fs::path& path : {folder.path(), folder.path().parent_path()}) {
    unplug(path);
    EXPECT_ERROR(folder.list(), IoError, "is a link to a folder that is not there");
  }
  unplug(root() / "server-0/server.json");
  EXPECT_ERROR(DataDir{root() / "server-0"}, DataError, "cannot read");
}

}  // namespace
}  // namespace shardstep
