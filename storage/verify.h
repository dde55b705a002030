#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "storage/checkpoint.h"

namespace shardstep {

/// Reads everything, and hashes what does not depend on the number of shards. Throws DataError.
uint64_t digest_of(const CheckpointReader& checkpoint);

struct Damage {
  /// Each is empty if the fault cannot be laid to one.
  std::optional<uint32_t> shard;
  std::optional<std::string> tensor;
  std::string text;
};

/// Checks every checksum, and that the parts add up to the whole. Goes on past a fault.
std::vector<Damage> find_damage(const StoredCheckpoint& stored);

}  // namespace shardstep
