#pragma once

#include <cstdint>
#include <limits>
#include <stdexcept>

#include <nlohmann/json.hpp>

namespace shardstep {

/// A number from a file. Throws std::invalid_argument unless it is a whole one that fits a T, where
/// json::get() would cut it down or, for 1e300, do what is undefined.
template <typename T>
T json_integer(const nlohmann::json& stored) {
  using Limits = std::numeric_limits<T>;
  const bool fits =
      stored.is_number_unsigned()
          ? stored.get<uint64_t>() <= static_cast<uint64_t>(Limits::max())
          : stored.is_number_integer() && stored.get<int64_t>() >= int64_t{Limits::min()};
  if (!fits) throw std::invalid_argument("a number is not whole, or is out of its range");
  return stored.get<T>();
}

}  // namespace shardstep
