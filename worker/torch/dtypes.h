#pragma once

#include <algorithm>
#include <array>
#include <optional>

#include <c10/core/ScalarType.h>

#include "common/job/manifest.h"

namespace shardstep {

/// In the order of DType.
inline constexpr std::array kScalarTypes = {
    c10::kFloat, c10::kHalf, c10::kBFloat16, c10::kDouble, c10::kLong,         c10::kInt,
    c10::kShort, c10::kChar, c10::kByte,     c10::kBool,   c10::kComplexFloat, c10::kComplexDouble};

inline c10::ScalarType to_scalar_type(DType dtype) {
  return kScalarTypes.at(static_cast<size_t>(dtype));
}

inline std::optional<DType> to_dtype(c10::ScalarType type) {
  const auto* found = std::find(kScalarTypes.begin(), kScalarTypes.end(), type);
  if (found == kScalarTypes.end()) return std::nullopt;
  return static_cast<DType>(found - kScalarTypes.begin());
}

}  // namespace shardstep
