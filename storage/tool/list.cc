#include <algorithm>
#include <array>

#include <fmt/format.h>

#include "common/base/text.h"
#include "storage/tool/report.h"
#include "storage/tool/selection.h"

namespace shardstep::ckpt {
namespace {

// In the order of StoredCheckpoint::Status.
constexpr std::array kStatusNames = {"complete", "unfinished", "partly pruned", "missing shards"};

Json describe_files(const StoredCheckpoint& checkpoint, const StoredCheckpoint::Headers& headers) {
  const char* status = kStatusNames.at(static_cast<size_t>(checkpoint.status));
  return {{"step", checkpoint.name.step},
          {"serial", checkpoint.name.serial},
          {"shards", checkpoint.name.shards},
          {"copies", std::ranges::min(checkpoint.copies())},
          {"time", headers.time_ms ? Json(format_time(*headers.time_ms)) : Json()},
          {"bytes", checkpoint.bytes()},
          {"complete", checkpoint.complete()},
          {"status", headers.read_error ? "unreadable" : status},
          {"missing_shards", checkpoint.missing_shards()}};
}

void print_list(const Json& jobs) {
  Json rows = Json::array();
  for (const Json& job : jobs) {
    for (Json row : job["checkpoints"]) {
      row["job"] = job["job"];
      row["size"] = format_bytes(row["bytes"]);
      if (row["status"] == kStatusNames.back()) {
        row["status"] = "missing shards " + cell(row["missing_shards"]);
      }
      rows.push_back(std::move(row));
    }
  }
  if (rows.empty()) return fmt::print("no jobs\n");
  print_table(rows, {"job", "step", "time", "size", "shards", "copies", "status"});
}

}  // namespace

int list(const Options& options) {
  Json jobs = Json::array();
  for (const NamedJob& job : select_jobs(options.selection)) {
    Json checkpoints = Json::array();
    for (const StoredCheckpoint& each : job.stored.checkpoints) {
      const StoredCheckpoint::Headers headers = each.read_headers();
      if (headers.read_error) say(*headers.read_error);
      checkpoints.push_back(describe_files(each, headers));
    }
    jobs.push_back({{"job", job.name}, {"checkpoints", std::move(checkpoints)}});
  }
  options.json ? print_json({{"jobs", jobs}}) : print_list(jobs);
  return 0;
}

}  // namespace shardstep::ckpt
