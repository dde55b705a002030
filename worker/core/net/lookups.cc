#include "worker/core/net/lookups.h"

#include <algorithm>

#include <fmt/format.h>

#include "common/base/text.h"

namespace shardstep {

Lookups make_lookups(const JobSpec& spec, WantedRows wanted, bool deferred) {
  const size_t shards = spec.addresses.size();
  Lookups lookups(shards, {msg::Lookup{.deferred = deferred}, {}});
  std::vector<std::vector<int64_t>> ids(shards);
  std::vector<uint64_t> bytes(shards);
  for (auto& [tensor, of_table] : wanted) {
    if (!std::is_sorted(of_table.begin(), of_table.end()))
      std::sort(of_table.begin(), of_table.end());
    of_table.erase(std::unique(of_table.begin(), of_table.end()), of_table.end());
    for (auto& [request, payload] : lookups) {
      request.tensors.push_back(tensor);
      request.counts.push_back(0);
    }
    for (const int64_t id : of_table) {
      const uint32_t shard = shard_of_row(id, shards);
      ids[shard].push_back(id);
      ++lookups[shard].first.counts.back();
      bytes[shard] += row_dim(spec.tensors[tensor]) * sizeof(float);
    }
  }
  for (size_t shard = 0; shard < shards; ++shard) {
    if (bytes[shard] > limits::kLookupBytes || ids[shard].size() > limits::kLookupIds) {
      throw UsageError(
          fmt::format("one lookup asks a server for {} rows of {}, and the most is {} or {}. Look "
                      "up fewer ids at a time.",
                      ids[shard].size(), format_bytes(bytes[shard]), limits::kLookupIds,
                      format_bytes(limits::kLookupBytes)));
    }
    lookups[shard].second = Bytes::copy_of(ids[shard].data(), ids[shard].size() * sizeof(int64_t));
  }
  return lookups;
}

WantedRows wanted_by(const Lookups& lookups) {
  WantedRows wanted;
  for (const auto& [request, payload] : lookups) {
    const int64_t* next = payload.at<int64_t>();
    for (size_t i = 0; i < request.tensors.size(); next += request.counts[i++]) {
      std::vector<int64_t>& ids = wanted[request.tensors[i]];
      ids.insert(ids.end(), next, next + request.counts[i]);
    }
  }
  return wanted;
}

}  // namespace shardstep
