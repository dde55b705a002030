#include "server/embedding/spill_database.h"

#include <limits>
#include <vector>

#include <fmt/format.h>
#include <rocksdb/snapshot.h>
#include <rocksdb/version.h>
#include <rocksdb/write_batch.h>

#include "storage/files/errors.h"

namespace shardstep {
namespace {

constexpr int64_t kLowestId = std::numeric_limits<int64_t>::min();

void require(const rocksdb::Status& status, std::string_view action, const rocksdb::DB& db) {
  if (status.ok()) return;
  const std::string text =
      fmt::format("cannot {} table rows in {}: {}. Check that disk and its free space.", action,
                  db.GetName(), status.ToString());
  if (status.IsCorruption() && action == "read") throw DamageError(text);
  throw IoError(text);
}

const void* row_in(const rocksdb::Slice& value, const SpillStore::Space& space,
                   const rocksdb::DB& db) {
  if (value.size() != space.row_bytes) {
    require(rocksdb::Status::Corruption("a row has the wrong size"), "read", db);
  }
  return value.data();
}

class SpaceCursor : public SpillStore::Cursor {
 public:
  SpaceCursor(rocksdb::DB& db, const rocksdb::Snapshot* snapshot, const SpillStore::Space& space)
      : db_(db), space_(space), end_key_(space.number + 1, kLowestId), end_(end_key_.slice()) {
    options_.snapshot = snapshot;
    options_.iterate_upper_bound = &end_;
  }

  bool next() override {
    if (!iterator_) {
      seek(kLowestId);
    } else {
      if ((walked_ += space_.row_bytes) >= kBytesPerIterator) seek(id);
      if (iterator_->Valid()) iterator_->Next();
    }
    if (!iterator_->Valid()) {
      require(iterator_->status(), "read", db_);
      return false;
    }
    id = SpillKey::id_of(iterator_->key());
    row = row_in(iterator_->value(), space_, db_);
    return true;
  }

 private:
  /// An iterator keeps the memtables and files that it began with, so none may last long.
  static constexpr size_t kBytesPerIterator = size_t{2} << 20U;

  void seek(int64_t first) {
    iterator_.reset(db_.NewIterator(options_));
    iterator_->Seek(SpillKey(space_.number, first).slice());
    walked_ = 0;
  }

  rocksdb::DB& db_;
  SpillStore::Space space_;
  SpillKey end_key_;
  rocksdb::Slice end_;
  rocksdb::ReadOptions options_;
  std::unique_ptr<rocksdb::Iterator> iterator_;
  size_t walked_ = 0;
};

class SpaceView : public SpillStore::View {
 public:
  SpaceView(rocksdb::DB& db, std::shared_ptr<const SpillStore::Space> space)
      : db_(db), space_(std::move(space)), snapshot_(&db) {}

  std::unique_ptr<SpillStore::Cursor> cursor() const override {
    return std::make_unique<SpaceCursor>(db_, snapshot_.snapshot(), *space_);
  }

 private:
  rocksdb::DB& db_;
  std::shared_ptr<const SpillStore::Space> space_;
  mutable rocksdb::ManagedSnapshot snapshot_;
};

}  // namespace

SpillDatabase::SpillDatabase(const std::filesystem::path& scratch, LiveSpaces& live)
    : folder_(scratch), env_(make_scratch_env()) {
  const rocksdb::Options options = disk_options(*env_, live);
#if ROCKSDB_MAJOR >= 10
  const rocksdb::Status status = rocksdb::DB::Open(options, folder_.path(), &db_);
#else
  rocksdb::DB* opened = nullptr;
  const rocksdb::Status status = rocksdb::DB::Open(options, folder_.path(), &opened);
  db_.reset(opened);
#endif
  if (!status.ok()) {
    throw IoError(fmt::format("cannot open {} for table rows: {}.", folder_.path().string(),
                              status.ToString()));
  }
}

void SpillDatabase::write(const RowBatch& rows) {
  rocksdb::WriteBatch batch(rows.bytes());
  rows.for_each([&](uint64_t space, int64_t id, std::string_view row) {
    const SpillKey key(space, id);
    require(batch.Put(key.slice(), row), "write", *db_);
  });
  rocksdb::WriteOptions options;
  options.disableWAL = true;
  require(db_->Write(options, &batch), "write", *db_);
}

void SpillDatabase::get(const SpillStore::Space& space, std::span<const int64_t> ids,
                        const SpillStore::OnRow& on_row) const {
  std::vector<SpillKey> keys;
  std::vector<rocksdb::Slice> slices;
  keys.reserve(ids.size());
  slices.reserve(ids.size());
  for (const int64_t id : ids) slices.push_back(keys.emplace_back(space.number, id).slice());
  std::vector<rocksdb::PinnableSlice> values(ids.size());
  std::vector<rocksdb::Status> statuses(ids.size());
  db_->MultiGet({}, db_->DefaultColumnFamily(), ids.size(), slices.data(), values.data(),
                statuses.data());
  for (size_t i = 0; i < ids.size(); ++i) {
    if (statuses[i].IsNotFound()) continue;
    require(statuses[i], "read", *db_);
    on_row(i, row_in(values[i], space, *db_));
  }
}

std::unique_ptr<SpillStore::View> SpillDatabase::view(
    std::shared_ptr<const SpillStore::Space> space) const {
  return std::make_unique<SpaceView>(*db_, std::move(space));
}

uint64_t SpillDatabase::index_bytes() const {
  uint64_t bytes = 0;
  db_->GetIntProperty(rocksdb::DB::Properties::kEstimateTableReadersMem, &bytes);
  return bytes;
}

}  // namespace shardstep
