#include "server/tables/disk.h"

#include <algorithm>
#include <limits>
#include <optional>
#include <tuple>
#include <vector>

#include <fmt/format.h>
#include <rocksdb/db.h>
#include <rocksdb/snapshot.h>
#include <rocksdb/version.h>
#include <rocksdb/write_batch.h>

#include "server/tables/disk_options.h"
#include "server/tables/scratch_folder.h"
#include "shardstep/error.h"

namespace shardstep {
namespace {

constexpr size_t kBatchBytes = size_t{1} << 20U;
constexpr int64_t kLowestId = std::numeric_limits<int64_t>::min();

void require(const rocksdb::Status& status, const char* action, const rocksdb::DB& db) {
  if (status.ok()) return;
  throw DataError(fmt::format("cannot {} table rows in {}: {}. Check that disk and its free space.",
                              action, db.GetName(), status.ToString()));
}

const void* row_in(const rocksdb::Slice& value, const Disk::Space& space, const rocksdb::DB& db) {
  if (value.size() != space.row_bytes) {
    require(rocksdb::Status::Corruption("a row has the wrong size"), "read", db);
  }
  return value.data();
}

std::unique_ptr<rocksdb::DB> open_db(const std::string& path, LiveSpaces& live) {
  std::unique_ptr<rocksdb::DB> db;
#if ROCKSDB_MAJOR >= 10
  const rocksdb::Status status = rocksdb::DB::Open(disk_options(live), path, &db);
#else
  rocksdb::DB* opened = nullptr;
  const rocksdb::Status status = rocksdb::DB::Open(disk_options(live), path, &opened);
  db.reset(opened);
#endif
  if (!status.ok()) {
    throw DataError(fmt::format("cannot open {} for table rows: {}.", path, status.ToString()));
  }
  return db;
}

class SpaceCursor : public Disk::Cursor {
 public:
  SpaceCursor(rocksdb::DB& db, const rocksdb::Snapshot* snapshot, const Disk::Space& space)
      : db_(db), space_(space), end_key_(space.number + 1, kLowestId), end_(end_key_.slice()) {
    rocksdb::ReadOptions options;
    options.snapshot = snapshot;
    options.fill_cache = false;
    options.iterate_upper_bound = &end_;
    iterator_.reset(db.NewIterator(options));
  }

  bool next() override {
    if (std::exchange(started_, true)) {
      iterator_->Next();
    } else {
      iterator_->Seek(DiskKey(space_.number, kLowestId).slice());
    }
    if (!iterator_->Valid()) {
      require(iterator_->status(), "read", db_);
      return false;
    }
    id = DiskKey::id_of(iterator_->key());
    row = row_in(iterator_->value(), space_, db_);
    return true;
  }

 private:
  rocksdb::DB& db_;
  Disk::Space space_;
  DiskKey end_key_;
  rocksdb::Slice end_;
  std::unique_ptr<rocksdb::Iterator> iterator_;
  bool started_ = false;
};

class SpaceView : public Disk::View {
 public:
  SpaceView(rocksdb::DB& db, std::shared_ptr<const Disk::Space> space)
      : db_(db), space_(std::move(space)), snapshot_(&db) {}

  std::unique_ptr<Disk::Cursor> cursor() const override {
    return std::make_unique<SpaceCursor>(db_, snapshot_.snapshot(), *space_);
  }

 private:
  rocksdb::DB& db_;
  std::shared_ptr<const Disk::Space> space_;
  mutable rocksdb::ManagedSnapshot snapshot_;
};

}  // namespace

struct Disk::State {
  struct Change {
    uint64_t space;
    int64_t id;
    /// In `values`. An erasure has no bytes.
    size_t offset;
    size_t size;
  };

  std::filesystem::path scratch;
  LiveSpaces live;
  std::optional<ScratchFolder> folder;
  std::unique_ptr<rocksdb::DB> db;

  std::vector<Change> changes;
  std::string values;
  rocksdb::WriteBatch batch;
  std::optional<std::string> failure;

  void write() {
    if (!db) db = open_db(folder.emplace(scratch).path(), live);
    // The memtable takes keys in order several times as fast.
    std::stable_sort(changes.begin(), changes.end(), [](const Change& a, const Change& b) {
      return std::tie(a.space, a.id) < std::tie(b.space, b.id);
    });
    batch.Clear();
    for (const Change& change : changes) {
      const DiskKey key(change.space, change.id);
      const rocksdb::Slice value(values.data() + change.offset, change.size);
      require(value.empty() ? batch.Delete(key.slice()) : batch.Put(key.slice(), value), "write",
              *db);
    }
    rocksdb::WriteOptions options;
    options.disableWAL = true;
    require(db->Write(options, &batch), "write", *db);
    changes.clear();
    values.clear();
  }
};

Disk::Disk(std::filesystem::path scratch) : state_(std::make_unique<State>()) {
  ScratchFolder::wipe_leftovers(scratch);
  state_->scratch = std::move(scratch);
}

Disk::~Disk() = default;

std::shared_ptr<const Disk::Space> Disk::make_space(size_t row_bytes) {
  LiveSpaces& live = state_->live;
  std::unique_lock lock(live.mutex);
  const uint64_t number = live.next++;
  live.numbers.insert(number);
  lock.unlock();
  return {new Space{number, row_bytes}, [&live](const Space* space) {
            const std::lock_guard held(live.mutex);
            live.numbers.erase(space->number);
            delete space;
          }};
}

void Disk::put(const Space& space, int64_t id, const float* row) {
  state_->changes.push_back({space.number, id, state_->values.size(), space.row_bytes});
  state_->values.append(reinterpret_cast<const char*>(row), space.row_bytes);
  if (state_->values.size() + state_->changes.size() * sizeof(State::Change) >= kBatchBytes) {
    flush();
  }
}

void Disk::erase(const Space& space, int64_t id) {
  state_->changes.push_back({space.number, id, 0, 0});
}

void Disk::flush() {
  check();
  if (state_->changes.empty()) return;
  try {
    state_->write();
  } catch (const std::exception& error) {
    fail(error.what());
    throw;
  }
}

void Disk::fail(const std::string& text) { state_->failure = text; }

void Disk::check() const {
  if (state_->failure) throw DataError(*state_->failure);
}

void Disk::get(const Space& space, std::span<const int64_t> ids,
               const std::function<void(size_t, const void*)>& on_row) const {
  rocksdb::DB& db = *state_->db;
  std::vector<DiskKey> keys;
  std::vector<rocksdb::Slice> slices;
  keys.reserve(ids.size());
  slices.reserve(ids.size());
  for (const int64_t id : ids) slices.push_back(keys.emplace_back(space.number, id).slice());
  std::vector<rocksdb::PinnableSlice> values(ids.size());
  std::vector<rocksdb::Status> statuses(ids.size());
  db.MultiGet({}, db.DefaultColumnFamily(), ids.size(), slices.data(), values.data(),
              statuses.data());
  for (size_t i = 0; i < ids.size(); ++i) {
    if (statuses[i].IsNotFound()) continue;
    require(statuses[i], "read", db);
    on_row(i, row_in(values[i], space, db));
  }
}

std::unique_ptr<Disk::View> Disk::view(std::shared_ptr<const Space> space) const {
  return std::make_unique<SpaceView>(*state_->db, std::move(space));
}

}  // namespace shardstep
