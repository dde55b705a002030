#include "server/node/job_list.h"

#include <set>

#include "common/base/text.h"
#include "storage/catalog.h"

namespace shardstep {
namespace {

/// Those of which there is a part, in any checkpoint of that many shards.
std::vector<uint32_t> shards_held(const StoredJob& job, uint32_t shards) {
  std::set<uint32_t> held;
  for (const StoredCheckpoint& checkpoint : job.checkpoints) {
    if (checkpoint.name.shards != shards) continue;
    for (const StoredCheckpoint::Part& part : checkpoint.parts) held.insert(part.shard);
  }
  return {held.begin(), held.end()};
}

}  // namespace

std::vector<msg::JobInfo> describe_jobs(const std::vector<std::filesystem::path>& data_dirs) {
  std::vector<msg::JobInfo> list;
  for (const StoredJob& job : find_jobs(data_dirs)) {
    if (job.checkpoints.empty()) continue;
    msg::JobInfo& info = list.emplace_back();
    info.name = job.shown_name();
    for (const StoredCheckpoint& checkpoint : job.checkpoints) {
      info.bytes += checkpoint.bytes();
      if (checkpoint.retained()) ++info.checkpoints;
    }
    const StoredCheckpoint& newest =
        job.newest() != nullptr ? *job.newest() : job.checkpoints.front();
    const StoredCheckpoint::Headers headers = newest.read_headers();
    info.shards = newest.name.shards;
    info.held = shards_held(job, info.shards);
    info.job_id = headers.job_id;
    info.read_error = headers.read_error.value_or("");
    if (!newest.retained()) continue;
    info.step = newest.name.step;
    info.time_ms = headers.time_ms.value_or(0);
  }
  return list;
}

UnavailableError still_running(const std::string& name) {
  return UnavailableError("job " + quote(name) + " is running. Stop its workers first.");
}

}  // namespace shardstep
