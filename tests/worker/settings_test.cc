#include "worker/core/settings/settings.h"

#include <cstdlib>
#include <map>

#include "tests/support.h"

namespace shardstep {
namespace {

Settings with(const std::map<std::string, std::string>& variables, const Options& options = {}) {
  clearenv();
  setenv("SHARDSTEP_SERVERS", "a:1", 1);
  for (const auto& [name, value] : variables) setenv(name.c_str(), value.c_str(), 1);
  return Settings(options);
}

TEST(Settings, ComeFromTheArgumentThenTorchrunThenSlurmThenKubernetes) {
  std::map<std::string, std::string> variables = {{"SLURM_NTASKS", "8"},
                                                  {"JOB_COMPLETION_INDEX", "1"}};
  EXPECT_EQ(with(variables).rank, 1);
  variables["SLURM_PROCID"] = "2";
  EXPECT_EQ(with(variables).rank, 2);
  variables["RANK"] = " 3\r\n";
  EXPECT_EQ(with(variables).rank, 3);
  EXPECT_EQ(with(variables, {.rank = 4}).rank, 4);
  EXPECT_EQ(with(variables).world_size, 8);
  EXPECT_EQ(with({{"SHARDSTEP_JOB", "gan"}}, {.name = "critic"}).job, "gan/critic");
  EXPECT_EQ(with({{"SHARDSTEP_TIMEOUT", "1.5"}}).timeout_ms, 1500);
}

TEST(Settings, NameTheVariableAtFault) {
  EXPECT_ERROR(with({{"RANK", "one"}}), UsageError, "RANK is \"one\"");
  EXPECT_ERROR(with({{"RANK", "2"}, {"WORLD_SIZE", "2"}}), UsageError, "rank 2 does not fit");
  EXPECT_ERROR(with({{"WORLD_SIZE", "2"}}), UsageError, "Set RANK");
  EXPECT_ERROR(with({{"SHARDSTEP_TIMEOUT", "5m"}}), UsageError, "SHARDSTEP_TIMEOUT is \"5m\"");
  EXPECT_ERROR(with({{"SHARDSTEP_TIMEOUT", "nan"}}), UsageError, "SHARDSTEP_TIMEOUT is nan");
  EXPECT_ERROR(with({{"SHARDSTEP_SERVERS", " "}}), UsageError, "no servers are given");
  EXPECT_ERROR(with({{"SHARDSTEP_MODE", "hogwild"}}), UsageError, "SHARDSTEP_MODE");
}

TEST(Settings, ChooseSmallerChunksBeyondLoopback) {
  EXPECT_EQ(with({{"SHARDSTEP_SERVERS", "127.0.0.1:1,localhost:2"}}).chunk_bytes_for(1), 1 << 20);
  const Settings remote = with({{"SHARDSTEP_SERVERS", "127.0.0.1:1,127.example:2"}});
  EXPECT_EQ(remote.chunk_bytes_for(1 << 30), 256 << 10);
  EXPECT_EQ(remote.chunk_bytes_for(25 << 20), 128 << 10);
  EXPECT_EQ(remote.chunk_bytes_for(1), 64 << 10);
}

}  // namespace
}  // namespace shardstep
