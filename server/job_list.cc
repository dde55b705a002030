#include "server/job_list.h"

#include "storage/catalog.h"

namespace shardstep {

std::vector<msg::JobInfo> describe_jobs(const std::vector<std::filesystem::path>& data_dirs) {
  std::vector<msg::JobInfo> list;
  for (const StoredJob& job : find_jobs(data_dirs)) {
    if (job.checkpoints.empty()) continue;
    msg::JobInfo& info = list.emplace_back();
    info.name = summarize(job).name;
    for (const StoredCheckpoint& checkpoint : job.checkpoints) {
      info.bytes += checkpoint.bytes();
      if (checkpoint.retained()) ++info.checkpoints;
    }
    if (const StoredCheckpoint* newest = job.newest()) {
      info.step = newest->name.step;
      info.shards = newest->name.shards;
      info.time_ms = newest->time_ms().value_or(0);
    }
  }
  return list;
}

}  // namespace shardstep
