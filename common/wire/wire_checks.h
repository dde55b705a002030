#pragma once

#include <bit>
#include <cstdint>

#include "common/wire/message.h"

// What FlatBuffers' verifier leaves unchecked. Each throws ProtocolError.

namespace shardstep {

/// The verifier lets many entries point at the same bytes, so a small header could unpack to
/// gigabytes. Honest ones never share, which bounds their contents by their own size.
void expect_no_sharing(const wire::Envelope& envelope, size_t header_bytes);

// It also takes a vector of 8-byte elements to be aligned if its 4-byte length is. Null passes.

template <typename T>
void expect_aligned(const flatbuffers::Vector<T>* vector) {
  expect(vector == nullptr || vector->size() == 0 ||
             std::bit_cast<uintptr_t>(vector->Data()) % sizeof(uint64_t) == 0,
         "a message is misaligned");
}
void expect_aligned(const wire::JobSpec* spec);
void expect_aligned(const wire::Commit* commit);
void expect_aligned(const wire::Envelope& envelope);

}  // namespace shardstep
