#pragma once

#include <span>

#include "common/wire/message.h"

namespace shardstep {

/// Whether combine() can do that with elements of this type.
bool can_combine(Combiner combiner, DType dtype);

/// Fills `result` from the shares of one piece, in their order. None of them is empty, and each
/// fits `piece`. Integers wrap around, and 16-bit floats are rounded once, at the end.
void combine(const msg::Reduce& piece, std::span<const Bytes> shares, const Bytes& result);

}  // namespace shardstep
