#pragma once

#include <filesystem>
#include <functional>
#include <memory>
#include <span>

#include <rocksdb/db.h>

#include "server/embedding/disk.h"
#include "server/embedding/disk_options.h"
#include "server/embedding/row_batch.h"
#include "server/embedding/scratch_folder.h"

namespace shardstep {

/// The open RocksDB behind a Disk. Thread-safe. Calls throw IoError, or DamageError if rows that it
/// took cannot be had again. After a failed write it can still be read.
class Database {
 public:
  Database(const std::filesystem::path& scratch, LiveSpaces& live);

  /// Faster if the batch is sorted.
  void write(const RowBatch& rows);
  /// As Disk::get().
  void get(const Disk::Space& space, std::span<const int64_t> ids, const Disk::OnRow& on_row) const;
  std::unique_ptr<Disk::View> view(std::shared_ptr<const Disk::Space> space) const;
  uint64_t index_bytes() const;

 private:
  ScratchFolder folder_;
  std::unique_ptr<rocksdb::Env> env_;
  std::unique_ptr<rocksdb::DB> db_;
};

}  // namespace shardstep
