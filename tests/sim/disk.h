#pragma once

#include <functional>
#include <map>
#include <memory>
#include <set>
#include <string>

#include <rocksdb/env.h>

namespace shardstep::sim {

/// A server's files, in memory. A file's bytes are safe once it is synced, and its name once its
/// folder is.
class Disk {
 public:
  /// With `lies`, syncs do nothing.
  explicit Disk(bool lies);
  ~Disk();

  rocksdb::Env* env() const { return env_.get(); }
  /// After that many more changes, no further one reaches the disk, and each fails.
  void cut_power_after(uint64_t changes);
  void set_full(bool full);
  /// Each open, read, listing or look at a size asks `fails` first, and gets an I/O error if it
  /// says so. With `as_zeros`, a read gets zeros in place of the error.
  void fail_reads(std::function<bool()> fails, bool as_zeros);
  /// Whether it has a checkpoint's part of that step or a later one.
  bool has_part_from(int64_t step) const;
  /// The names of its files, without their folders.
  std::set<std::string> files() const;
  /// Loses every file.
  void wipe();
  /// Keeps what was synced, and of the rest what `survives` says. The power is back afterwards.
  void crash(const std::function<bool()>& survives);

 private:
  class Files;
  std::shared_ptr<Files> files_;
  std::unique_ptr<rocksdb::Env> env_;
};

}  // namespace shardstep::sim
