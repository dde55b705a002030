#pragma once

#include <cstdint>
#include <memory>
#include <mutex>
#include <set>

#include <rocksdb/env.h>
#include <rocksdb/options.h>

namespace shardstep {

/// A row's key: its space and then its id, as bytes that sort as the numbers do.
class SpillKey {
 public:
  SpillKey(uint64_t space, int64_t id) {
    store(space, bytes_);
    store(static_cast<uint64_t>(id) ^ kSign, bytes_ + 8);
  }
  rocksdb::Slice slice() const { return {bytes_, sizeof bytes_}; }

  static uint64_t space_of(const rocksdb::Slice& key) { return load(key.data()); }
  static int64_t id_of(const rocksdb::Slice& key) {
    return static_cast<int64_t>(load(key.data() + 8) ^ kSign);
  }

 private:
  static constexpr uint64_t kSign = uint64_t{1} << 63U;

  static void store(uint64_t value, char* to) {
    for (unsigned i = 0; i < 8; ++i) to[i] = static_cast<char>(value >> (56 - 8 * i));
  }
  static uint64_t load(const char* from) {
    uint64_t value = 0;
    for (unsigned i = 0; i < 8; ++i) value = value << 8U | static_cast<uint8_t>(from[i]);
    return value;
  }

  char bytes_[16];
};

/// The spaces whose rows compaction must keep: those in `numbers`, and all from `next` on.
struct LiveSpaces {
  std::mutex mutex;
  std::set<uint64_t> numbers;
  uint64_t next = 0;
};

/// The host's files, except that they are never synced. Most are then compacted away before the
/// kernel has written them.
std::unique_ptr<rocksdb::Env> make_scratch_env();

/// Settings for random reads and writes of rows. Both arguments must outlive the database.
rocksdb::Options disk_options(rocksdb::Env& env, LiveSpaces& live);

}  // namespace shardstep
