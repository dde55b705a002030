#pragma once

#include <array>
#include <cstdint>
#include <string_view>

#include <rocksdb/options.h>

#include "storage/checkpoint/part.h"

// The keys and table options that PartWriter and PartReader share.

namespace shardstep {

/// No run, row batch or piece of a state is longer, unless a single row is.
constexpr size_t kValueBytes = size_t{1} << 20U;

/// The first byte of a key, and so the order of the file.
enum class Record : uint8_t { kHeader, kState, kRun, kRows, kContents };

/// Where a value belongs. Keys sort as these fields do.
struct Place {
  Record record = Record::kHeader;
  /// A tensor's number, or a state's.
  uint32_t item = 0;
  /// For a run: 0 for the weights, and 1 + a state array's number.
  uint8_t array = 0;
  /// The first element, byte or row_position().
  uint64_t first = 0;
};

/// Where a section's first value may be, at the lowest.
Place start_of(uint32_t tensor, int array);

/// Keeps the order of signed ids.
constexpr uint64_t row_position(int64_t id) {
  return static_cast<uint64_t>(id) ^ (uint64_t{1} << 63U);
}

/// A Place and then a checksum of it and its value. With the checksum here, values are written
/// straight from the caller's memory.
class Key {
 public:
  static constexpr size_t kPlaceBytes = 14;
  static constexpr size_t kBytes = kPlaceBytes + sizeof(uint64_t);

  /// Sorts before every other key of `place`.
  explicit Key(const Place& place);
  /// `salt` is 0 for the header, and the header's checksum() for the rest. That ties each value to
  /// its part.
  Key(const Place& place, std::string_view value, uint64_t salt);

  /// `bytes` has kBytes.
  static Place place_in(std::string_view bytes);

  std::string_view bytes() const { return {bytes_.data(), kBytes}; }
  std::string_view place_bytes() const { return {bytes_.data(), kPlaceBytes}; }
  uint64_t checksum() const;

 private:
  std::array<char, kBytes> bytes_{};
};

rocksdb::Options table_options(rocksdb::Env& env);

/// The same as in part.h, for any array of a part with this spec.
bool run_fits(const JobSpec& spec, uint32_t tensor, int array, uint64_t first, uint64_t bytes);

}  // namespace shardstep
