#include "server/embedding/spill_options.h"

#include <memory>

#include <rocksdb/compaction_filter.h>
#include <rocksdb/file_system.h>
#include <rocksdb/filter_policy.h>
#include <rocksdb/table.h>

namespace shardstep {
namespace {

constexpr size_t kMiB = size_t{1} << 20U;

/// Discards the rows of spaces that are gone. Range deletions would do the same, but each one slows
/// every read, and an undo log that spills makes one at each step.
class DeadSpaceFilter : public rocksdb::CompactionFilter {
 public:
  explicit DeadSpaceFilter(const LiveSpaces& live) : numbers_(live.numbers), next_(live.next) {}

  const char* Name() const override { return "DeadSpaceFilter"; }
  bool Filter(int /*level*/, const rocksdb::Slice& key, const rocksdb::Slice& /*value*/,
              std::string* /*new_value*/, bool* /*changed*/) const override {
    const uint64_t space = SpillKey::space_of(key);
    return space < next_ && !numbers_.contains(space);
  }

 private:
  std::set<uint64_t> numbers_;
  uint64_t next_;
};

class DeadSpaceFilters : public rocksdb::CompactionFilterFactory {
 public:
  explicit DeadSpaceFilters(LiveSpaces& live) : live_(live) {}

  const char* Name() const override { return "DeadSpaceFilters"; }
  std::unique_ptr<rocksdb::CompactionFilter> CreateCompactionFilter(
      const rocksdb::CompactionFilter::Context& /*context*/) override {
    const std::lock_guard lock(live_.mutex);
    return std::make_unique<DeadSpaceFilter>(live_);
  }

 private:
  LiveSpaces& live_;
};

class UnsyncedFile : public rocksdb::FSWritableFileOwnerWrapper {
 public:
  using FSWritableFileOwnerWrapper::FSWritableFileOwnerWrapper;

  rocksdb::IOStatus Sync(const rocksdb::IOOptions& /*options*/,
                         rocksdb::IODebugContext* /*context*/) override {
    return rocksdb::IOStatus::OK();
  }
};

class UnsyncedFiles : public rocksdb::FileSystemWrapper {
 public:
  UnsyncedFiles() : FileSystemWrapper(Default()) {}

  const char* Name() const override { return "UnsyncedFiles"; }
  rocksdb::IOStatus NewWritableFile(const std::string& path, const rocksdb::FileOptions& options,
                                    std::unique_ptr<rocksdb::FSWritableFile>* file,
                                    rocksdb::IODebugContext* context) override {
    rocksdb::IOStatus status = target()->NewWritableFile(path, options, file, context);
    if (status.ok()) *file = std::make_unique<UnsyncedFile>(std::move(*file));
    return status;
  }
};

}  // namespace

std::unique_ptr<rocksdb::Env> make_scratch_env() {
  return rocksdb::NewCompositeEnv(std::make_shared<UnsyncedFiles>());
}

rocksdb::Options disk_options(rocksdb::Env& env, LiveSpaces& live) {
  rocksdb::BlockBasedTableOptions table;
  table.filter_policy.reset(rocksdb::NewBloomFilterPolicy(10));
  table.checksum = rocksdb::kXXH3;
  // A row that is read moves to the RowMap, so a block cache would hold only what is not needed.
  // Indexes and filters stay in memory.
  table.no_block_cache = true;
  table.index_block_restart_interval = 8;

  rocksdb::Options options;
  options.table_factory.reset(rocksdb::NewBlockBasedTableFactory(table));
  options.compaction_filter_factory = std::make_shared<DeadSpaceFilters>(live);
  options.env = &env;
  options.create_if_missing = true;
  options.avoid_flush_during_shutdown = true;
  options.info_log_level = rocksdb::WARN_LEVEL;
  options.stats_dump_period_sec = 0;
  options.compression = rocksdb::kNoCompression;
  options.write_buffer_size = 16 * kMiB;
  options.max_write_buffer_number = 2;
  options.memtable_whole_key_filtering = true;
  options.memtable_prefix_bloom_size_ratio = 0.02;
  options.allow_concurrent_memtable_write = false;
  // Levelled compaction would write each row more often.
  options.compaction_style = rocksdb::kCompactionStyleUniversal;
  options.level0_file_num_compaction_trigger = 8;
  options.target_file_size_base = 256 * kMiB;
  options.max_background_jobs = 3;
  return options;
}

}  // namespace shardstep
