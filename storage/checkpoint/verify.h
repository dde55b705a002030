#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "storage/checkpoint/checkpoint.h"

namespace shardstep {

/// Reads everything, and hashes what does not depend on the number of shards. Throws DataError.
uint64_t digest_of(const CheckpointReader& checkpoint);

struct Fault {
  /// Each is empty if the fault cannot be laid to one.
  std::optional<uint32_t> shard;
  std::optional<std::string> tensor;
  std::string text;
  /// It could not be read, for an I/O error or a newer format, and may well be whole.
  bool unreadable = false;
  /// The checkpoint can be read all the same, from other copies.
  bool is_covered = false;
};

/// Checks every checksum, and that the parts add up to the whole. Goes on past a fault.
std::vector<Fault> find_faults(const StoredCheckpoint& stored);

}  // namespace shardstep
