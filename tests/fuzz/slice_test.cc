// A few seconds of each fuzz target, without coverage to guide it. The seed decides every input.

#include <gtest/gtest.h>

#include "common/os/posix.h"
#include "tests/fuzz/target.h"

namespace shardstep::fuzz {
namespace {

void run_slice(const Target& target, uint64_t inputs) {
  const std::vector<std::string> seeds = target.seeds();
  for (size_t i = 0; i < seeds.size(); ++i) ASSERT_TRUE(target.run(seeds[i])) << "seed " << i;
  inputs *= std::stoull(environment("SHARDSTEP_FUZZ_TIMES").value_or("1"));
  Random random(std::stoull(environment("SHARDSTEP_SEED").value_or("1")));
  uint64_t accepted = 0;
  for (uint64_t i = 0; i < inputs; ++i) {
    std::string input = seeds[i % seeds.size()];
    for (uint64_t changes = 1 + random() % 4; changes > 0; --changes) target.mutate(input, random);
    ASSERT_NO_THROW(accepted += target.run(input) ? 1 : 0) << testing::PrintToString(input);
  }
  // Or the mutations would be too rough to get anywhere, or too mild to matter.
  EXPECT_GT(accepted, inputs / 50);
  EXPECT_LT(accepted, inputs - inputs / 10);
}

TEST(FuzzSlice, OfHeaders) { run_slice(kWire, 50'000); }
TEST(FuzzSlice, OfConversations) { run_slice(kNode, 1000); }
TEST(FuzzSlice, OfFiles) { run_slice(kFiles, 5000); }

}  // namespace
}  // namespace shardstep::fuzz
