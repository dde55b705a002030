#include "common/job/copy_placement.h"

#include <random>

#include <fmt/format.h>
#include <gmock/gmock.h>

#include "common/job/placement.h"

namespace shardstep {
namespace {

using ::testing::ElementsAre;

std::vector<std::string> servers_on(const std::vector<int>& hosts) {
  std::vector<std::string> addresses;
  addresses.reserve(hosts.size());
  for (const int host : hosts)
    addresses.push_back(fmt::format("h{}:{}", host, addresses.size() + 1));
  return addresses;
}

TEST(CopyPlacement, BackupsAreOnOtherHostsAndEvenlySpread) {
  EXPECT_THAT(
      home_servers(servers_on({0, 0, 1, 1}), 2),
      ElementsAre(ElementsAre(0, 2), ElementsAre(1, 3), ElementsAre(2, 0), ElementsAre(3, 1)));
  EXPECT_THAT(home_servers(servers_on({0, 0, 0}), 2),
              ElementsAre(ElementsAre(0, 1), ElementsAre(1, 2), ElementsAre(2, 0)));
}

TEST(CopyPlacement, ACopyThatDoesNotFitIsLeftOut) {
  const JobSpec spec{.addresses = servers_on({0, 1, 2}), .replicas = 2};
  const CopyPlacement placement = place_copies(spec, {{1, 2}, {2, 2}}, {{1}, {1, 2}, {2}});
  EXPECT_TRUE(placement.is_short);
  EXPECT_EQ(placement.copies.size(), 4);
}

// Servers come and go at random. After each change the runs that follow must come to rest.
TEST(CopyPlacement, KeepsItsCopiesAndSettlesInOneMoreRun) {
  std::mt19937 random(0);
  for (int trial = 0; trial < 500; ++trial) {
    std::vector<int> hosts(3 + random() % 6);
    for (int& host : hosts) host = static_cast<int>(random() % 4);
    const JobSpec spec{.addresses = servers_on(hosts),
                       .replicas = 2 + (random() % 4 == 0 ? 1U : 0U)};
    Holders holders(hosts.size());
    std::map<uint32_t, uint64_t> room;
    for (uint32_t server = 0; server < hosts.size(); ++server) room[server] = UINT64_MAX;
    for (int change = 0; change < 10; ++change) {
      for (const bool is_first : {true, false}) {
        const CopyPlacement placement = place_copies(spec, room, holders);
        ASSERT_TRUE(is_first || !placement.is_interim) << "trial " << trial;
        const ShardMap map{.copies = placement.copies};
        check_map(spec, &map);
        const Holders before = std::exchange(holders, Holders(hosts.size()));
        for (const ShardCopy& copy : map.copies) {
          ASSERT_TRUE(room.contains(copy.server));
          ASSERT_TRUE(!copy.is_primary || change == 0 || before[copy.shard].contains(copy.server));
          holders[copy.shard].insert(copy.server);
        }
        for (uint32_t shard = 0; shard < hosts.size(); ++shard) {
          const auto is_kept = [&](uint32_t server) { return holders[shard].contains(server); };
          ASSERT_GE(holders[shard].size(), std::min<size_t>(spec.replicas, room.size()));
          ASSERT_GE(std::ranges::count_if(before[shard], is_kept),
                    std::min<size_t>(spec.replicas, before[shard].size()));
        }
      }
      const auto server = static_cast<uint32_t>(random() % hosts.size());
      if (room.try_emplace(server, UINT64_MAX).second || 2 * (room.size() - 1) <= hosts.size())
        continue;
      room.erase(server);
      for (std::set<uint32_t>& of_shard : holders) of_shard.erase(server);
    }
  }
}

TEST(AfterAMove, ChunksAndTheirCarriersStay) {
  JobSpec spec{.tensors = {{.name = "a", .shape = {300'000}}, {.name = "b", .shape = {70'000}}},
               .chunk_bytes = 1U << 20U,
               .addresses = servers_on({0, 1})};
  const Placement before(spec);
  spec.cut_for = 2;
  spec.addresses = servers_on({0, 1, 2, 3, 4});
  const Placement after(spec);
  ASSERT_EQ(after.chunks().size(), before.chunks().size());
  for (size_t i = 0; i < before.chunks().size(); ++i) {
    EXPECT_EQ(after.chunks()[i].bytes, before.chunks()[i].bytes);
    EXPECT_EQ(after.chunks()[i].turn, before.chunks()[i].index_in_shard);
  }
  for (size_t shard = 0; shard < 5; ++shard) EXPECT_FALSE(after.of_shard(shard).empty());
}

}  // namespace
}  // namespace shardstep
