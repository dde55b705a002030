#include "common/job/copy_placement.h"

#include <algorithm>
#include <optional>
#include <ranges>
#include <string_view>

namespace shardstep {
namespace {

/// Gives shards further servers, and counts what each server has.
class Spreader {
 public:
  explicit Spreader(const std::vector<std::string>& addresses) : load_(addresses.size()) {
    for (const std::string_view address : addresses)
      hosts_.push_back(address.substr(0, address.rfind(':')));
  }

  void add(std::vector<uint32_t>& servers, uint32_t server) {
    servers.push_back(server);
    ++load_[server];
  }

  /// Adds to a shard's `servers` until it has `count`, or no other `has_room` for it. Those that
  /// have `held` it come first.
  template <typename HasRoom>
  void fill(uint32_t shard, std::vector<uint32_t>& servers, size_t count,
            const std::set<uint32_t>& held, HasRoom has_room) {
    while (servers.size() < count) {
      std::optional<std::tuple<bool, bool, uint64_t, uint32_t>> best;
      for (uint32_t distance = 1; distance <= load_.size(); ++distance) {
        const auto server = static_cast<uint32_t>((shard + distance) % load_.size());
        if (std::ranges::count(servers, server) > 0 || !has_room(server, load_[server])) continue;
        const bool shares_host = std::ranges::any_of(
            servers, [&](uint32_t other) { return hosts_[other] == hosts_[server]; });
        const std::tuple cost(shares_host, !held.contains(server), load_[server], distance);
        best = std::min(best.value_or(cost), cost);
      }
      if (!best) return;
      add(servers, static_cast<uint32_t>((shard + std::get<3>(*best)) % load_.size()));
    }
  }

 private:
  std::vector<std::string_view> hosts_;
  std::vector<uint64_t> load_;
};

/// The server of the shard's number if it may be, else the one that serves fewest.
template <typename Servers>
uint32_t choose_primary(uint32_t shard, const Servers& servers,
                        const std::vector<uint32_t>& served) {
  return *std::ranges::min_element(
      servers, {}, [&](uint32_t server) { return std::pair(server != shard, served[server]); });
}

}  // namespace

std::vector<std::vector<uint32_t>> home_servers(const std::vector<std::string>& addresses,
                                                uint32_t replicas) {
  Spreader spreader(addresses);
  std::vector<std::vector<uint32_t>> homes(addresses.size());
  for (uint32_t shard = 0; shard < homes.size(); ++shard) spreader.add(homes[shard], shard);
  for (uint32_t count = 2; count <= replicas; ++count) {
    for (uint32_t shard = 0; shard < homes.size(); ++shard)
      spreader.fill(shard, homes[shard], count, {}, [](uint32_t, uint64_t) { return true; });
  }
  return homes;
}

CopyPlacement place_copies(const JobSpec& spec, const std::map<uint32_t, uint64_t>& room,
                           const Holders& holders) {
  const auto shards = static_cast<uint32_t>(spec.addresses.size());
  const auto homes = home_servers(spec.addresses, spec.replicas);
  Spreader spreader(spec.addresses);
  std::vector<std::vector<uint32_t>> wanted(shards);
  std::vector<uint32_t> served(shards);
  for (uint32_t shard = 0; shard < shards; ++shard) {
    for (const uint32_t server : homes[shard]) {
      if (room.contains(server)) spreader.add(wanted[shard], server);
    }
    if (room.contains(shard)) served[shard] = 1;
  }

  CopyPlacement placement;
  for (uint32_t shard = 0; shard < shards; ++shard) {
    std::vector<uint32_t>& servers = wanted[shard];
    const std::set<uint32_t>& held = holders[shard];
    spreader.fill(shard, servers, spec.replicas, held, [&](uint32_t server, uint64_t load) {
      return room.contains(server) && (load < room.at(server) || held.contains(server));
    });
    // Those that have it stand in, until as many of the others do.
    const auto has_it = [&](uint32_t server) { return held.contains(server); };
    for (const uint32_t server : held) {
      if (std::ranges::count(servers, server) > 0 ||
          std::cmp_greater_equal(std::ranges::count_if(servers, has_it), spec.replicas)) {
        continue;
      }
      placement.is_interim = placement.is_interim || servers.size() >= spec.replicas;
      spreader.add(servers, server);
    }
    if (servers.empty()) spreader.add(servers, room.begin()->first);

    std::vector<uint32_t> able;
    std::ranges::copy_if(servers, std::back_inserter(able), has_it);
    const uint32_t primary = choose_primary(shard, able.empty() ? servers : able, served);
    if (primary != shard) ++served[primary];
    placement.is_interim = placement.is_interim || (primary != shard && room.contains(shard));
    placement.is_short = placement.is_short || servers.size() < spec.replicas;
    for (const uint32_t server : servers)
      placement.copies.push_back(
          {.shard = shard, .server = server, .is_primary = server == primary});
  }
  return placement;
}

}  // namespace shardstep
