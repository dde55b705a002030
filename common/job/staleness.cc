#include "common/job/staleness.h"

#include <fmt/format.h>

namespace shardstep {

std::string describe(const Staleness& counts) {
  if (counts.empty()) return "no pushes";
  int64_t pushes = 0;
  int64_t sum = 0;
  for (const auto& [staleness, count] : counts) {
    pushes += count;
    sum += staleness * count;
  }
  const auto percentile = [&](int64_t percent) {
    auto entry = counts.begin();
    for (int64_t below = entry->second; 100 * below < percent * pushes; below += entry->second)
      ++entry;
    return entry->first;
  };
  return fmt::format("mean {:.2f}, median {}, 99th percentile {}, most {}, over {} pushes",
                     static_cast<double>(sum) / static_cast<double>(pushes), percentile(50),
                     percentile(99), percentile(100), pushes);
}

}  // namespace shardstep
