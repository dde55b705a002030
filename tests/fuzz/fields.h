#pragma once

#include <array>
#include <cstdint>

#include "common/memory/bytes.h"
#include "common/wire/wire_generated.h"

// Changes to a message's header that keep it well formed. They follow wire.fbs, so they reach new
// fields and messages by themselves.

namespace shardstep::fuzz {

/// Any bytes are a valid one.
struct Change {
  /// From the body down, each picks a field of a table, or an element or the length of a vector.
  std::array<uint8_t, 5> path;
  /// Whether the value is added, is small, is near a power of two and so on.
  uint8_t how;
  std::array<uint8_t, 2> value;
};

/// Those that a header may have.
wire::Body body_type(uint8_t number);

Bytes with_change(const Bytes& header, const Change& change);
Bytes with_epoch(const Bytes& header, uint64_t epoch);
/// Fields of the same name and type keep their values.
Bytes with_type(const Bytes& header, wire::Body type);

}  // namespace shardstep::fuzz
