#include "common/job/placement.h"

#include <algorithm>

#include "tests/support.h"

namespace shardstep {
namespace {

TEST(Placement, CoversEveryElementOnceAndCutsOnlyAtBlocks) {
  for (const uint32_t chunk_bytes : {16'384U, 50'000U, 1U << 20U}) {
    JobSpec spec = make_spec({0, 1, 4095, 4096, 4097, 1'000'003, 7, 300'000}, 3, 1);
    spec.chunk_bytes = chunk_bytes;
    const Placement placement(spec);
    std::vector<uint64_t> covered(spec.tensors.size());
    for (const Chunk& chunk : placement.chunks()) {
      EXPECT_LE(chunk.bytes, chunk_bytes);
      uint64_t used = 0;
      for (const Segment& segment : chunk.segments) {
        EXPECT_EQ(segment.first, covered[segment.tensor]);
        EXPECT_EQ(segment.first % kBlockElements, 0);
        EXPECT_GE(segment.offset, used);
        covered[segment.tensor] += segment.count;
        used = segment.offset + sizeof(float) * segment.count;
      }
      EXPECT_EQ(used, chunk.bytes);
    }
    for (size_t i = 0; i < covered.size(); ++i)
      EXPECT_EQ(covered[i], element_count(spec.tensors[i]));
  }
}

TEST(Placement, BalancesBytesEvenWithOneHugeTensor) {
  JobSpec spec = make_spec({50'000'000, 1000, 10, 70'000}, 5, 1);
  spec.chunk_bytes = 1U << 20U;
  const Placement placement(spec);
  std::vector<uint64_t> bytes(5);
  for (const Chunk& chunk : placement.chunks()) bytes[chunk.shard] += chunk.bytes;
  const auto [least, most] = std::minmax_element(bytes.begin(), bytes.end());
  EXPECT_LE(*most - *least, spec.chunk_bytes);
}

TEST(Placement, PacksSmallTensorsButKeepsTheKindsApart) {
  JobSpec spec = make_spec(std::vector<int64_t>(200, 16), 1, 1);
  spec.tensors[3].kind = TensorKind::Frozen;
  spec.tensors[4].kind = TensorKind::Buffer;
  spec.tensors[5].kind = TensorKind::Local;
  const Placement placement(spec);
  ASSERT_EQ(placement.chunks().size(), 3);
  EXPECT_EQ(placement.chunks()[0].segments.size(), 197);
  EXPECT_TRUE(placement.of_tensor(5).empty());
}

}  // namespace
}  // namespace shardstep
