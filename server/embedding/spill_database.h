#pragma once

#include <filesystem>
#include <functional>
#include <memory>
#include <span>

#include <rocksdb/db.h>

#include "server/embedding/row_batch.h"
#include "server/embedding/scratch_folder.h"
#include "server/embedding/spill_options.h"
#include "server/embedding/spill_store.h"

namespace shardstep {

/// The open RocksDB behind a SpillStore. Thread-safe. Calls throw IoError, or DamageError if rows
/// that it took cannot be had again. After a failed write it can still be read.
class SpillDatabase {
 public:
  SpillDatabase(const std::filesystem::path& scratch, LiveSpaces& live);

  /// Faster if the batch is sorted.
  void write(const RowBatch& rows);
  /// As SpillStore::get().
  void get(const SpillStore::Space& space, std::span<const int64_t> ids,
           const SpillStore::OnRow& on_row) const;
  std::unique_ptr<SpillStore::View> view(std::shared_ptr<const SpillStore::Space> space) const;
  uint64_t index_bytes() const;

 private:
  ScratchFolder folder_;
  std::unique_ptr<rocksdb::Env> env_;
  std::unique_ptr<rocksdb::DB> db_;
};

}  // namespace shardstep
