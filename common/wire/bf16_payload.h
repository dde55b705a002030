#pragma once

#include "common/memory/bytes.h"

// A chunk of float32 values as it travels in bfloat16: the same values at half the offsets.

namespace shardstep {

/// Rounds to nearest, except that a finite value stays finite.
Bytes to_bf16(const Bytes& values, const BytePool& pool);
/// The same for `values` plus `error`, which may be empty. What the rounding has lost goes into
/// `new_error`.
Bytes to_bf16(const Bytes& values, const Bytes& error, const Bytes& new_error,
              const BytePool& pool);
Bytes from_bf16(const Bytes& narrow, const BytePool& pool);

}  // namespace shardstep
