#include "common/os/cgroup.h"

#include <fstream>

#include <gtest/gtest.h>

#include "common/os/posix.h"

namespace shardstep {
namespace {

class CgroupTest : public testing::Test {
 protected:
  ~CgroupTest() override { remove_all(root_); }

  void put(const std::string& path, const std::string& text) const {
    create_directories((root_ / path).parent_path());
    std::ofstream(root_ / path) << text << '\n';
  }
  void expect_limits(uint64_t memory_bytes, uint64_t cores) const {
    const CgroupLimits limits = read_cgroup_limits(root_);
    EXPECT_EQ(limits.memory_bytes, memory_bytes);
    EXPECT_EQ(limits.cores, cores);
  }

 private:
  const std::filesystem::path root_ =
      testing::TempDir() + "shardstep-cgroup-" + std::to_string(random_id());
};

TEST_F(CgroupTest, WithoutCgroupsNothingIsLimited) { expect_limits(UINT64_MAX, UINT64_MAX); }

TEST_F(CgroupTest, TheTightestAncestorCountsInVersion2) {
  put("proc/self/mountinfo", "30 23 0:26 / /sys/fs/cgroup rw shared:4 - cgroup2 cgroup2 rw");
  put("proc/self/cgroup", "0::/slurm/job_7/step:0");
  put("sys/fs/cgroup/slurm/job_7/step:0/memory.max", "max");
  put("sys/fs/cgroup/slurm/job_7/step:0/cpu.max", "max 100000");
  put("sys/fs/cgroup/slurm/job_8/memory.max", "1");
  expect_limits(UINT64_MAX, UINT64_MAX);
  put("sys/fs/cgroup/slurm/memory.max", "9000");
  put("sys/fs/cgroup/slurm/job_7/memory.max", "5000");
  put("sys/fs/cgroup/slurm/cpu.max", "250000 100000");
  expect_limits(5000, 3);
  put("sys/fs/cgroup/slurm/job_7/step:0/memory.high", "4000");
  expect_limits(4000, 3);
}

TEST_F(CgroupTest, EachControllerHasItsOwnPathInVersion1) {
  put("proc/self/mountinfo",
      "31 30 0:27 / /cgroup/cpu,cpuacct rw - cgroup cgroup rw,cpu,cpuacct\n"
      "32 30 0:28 / /cgroup/memory rw - cgroup cgroup rw,memory\n"
      "33 30 0:29 / /cgroup/unified rw - cgroup2 cgroup2 rw");
  put("proc/self/cgroup", "5:cpuset:/other\n4:memory:/a/b\n3:cpu,cpuacct:/c/d\n0::/other");
  put("cgroup/memory/a/b/memory.limit_in_bytes", "9223372036854771712");
  put("cgroup/memory/a/memory.limit_in_bytes", "7000");
  put("cgroup/memory/other/memory.limit_in_bytes", "1");
  for (const auto& [cgroup, quota] : {std::pair("c/d", "-1"), {"c", "400000"}, {"other", "1"}}) {
    put("cgroup/cpu,cpuacct/" + std::string(cgroup) + "/cpu.cfs_quota_us", quota);
    put("cgroup/cpu,cpuacct/" + std::string(cgroup) + "/cpu.cfs_period_us", "100000");
  }
  expect_limits(7000, 4);
}

TEST_F(CgroupTest, AContainerSeesOnlyItsPartOfTheTree) {
  put("proc/self/mountinfo",
      R"(32 30 0:28 /pod\134x2d1 /my\040groups ro master:9 - cgroup cgroup rw,memory)");
  put("proc/self/cgroup", R"(4:memory:/pod\x2d1/inner)");
  put("my groups/inner/memory.limit_in_bytes", "6000");
  expect_limits(6000, UINT64_MAX);
  put("my groups/memory.stat", "cache 1\nhierarchical_memory_limit 3000\ntotal_rss 2");
  expect_limits(3000, UINT64_MAX);
}

TEST_F(CgroupTest, ASandboxMayHaveOnlyTheFiles) {
  put("sys/fs/cgroup/memory/memory.limit_in_bytes", "2000");
  put("sys/fs/cgroup/cpu.max", "50000 100000");
  expect_limits(2000, 1);
}

}  // namespace
}  // namespace shardstep
