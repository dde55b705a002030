#pragma once

#include <cstdint>
#include <map>
#include <string>

namespace shardstep {

/// How many pushes have had each staleness.
using Staleness = std::map<int64_t, int64_t>;

/// "mean 1.25, median 1, 99th percentile 3, most 7, over 1200 pushes".
std::string describe(const Staleness& counts);

}  // namespace shardstep
