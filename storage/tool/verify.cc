#include "storage/checkpoint/verify.h"

#include <algorithm>

#include <fmt/format.h>

#include "common/base/text.h"
#include "storage/tool/report.h"
#include "storage/tool/selection.h"

namespace shardstep::ckpt {
namespace {

Json verdict(const std::string& job, const StoredCheckpoint& checkpoint,
             const std::vector<Fault>& found) {
  Json faults = Json::array();
  for (const Fault& fault : found) {
    faults.push_back({{"shard", or_null(fault.shard)},
                      {"tensor", or_null(fault.tensor)},
                      {"message", fault.text},
                      {"covered", fault.is_covered}});
  }
  const bool failed =
      std::any_of(found.begin(), found.end(), [](const Fault& fault) { return !fault.unreadable; });
  const char* trouble = failed ? "failed" : "unreadable";
  return {{"job", job},
          {"step", checkpoint.name.step},
          {"serial", checkpoint.name.serial},
          {"shards", checkpoint.name.shards},
          {"bytes", checkpoint.bytes()},
          {"ok", found.empty()},
          {"status", found.empty() ? "ok" : trouble},
          {"faults", std::move(faults)}};
}

/// Adds a verdict on each retained checkpoint that a server does not prune meanwhile.
void verify_job(NamedJob job, std::optional<uint64_t> step, Json& verdicts) {
  const size_t before = verdicts.size();
  for (int attempt = 0; attempt < kAttempts; ++attempt) {
    std::vector<std::pair<const StoredCheckpoint*, std::vector<Fault>>> checked;
    for (const StoredCheckpoint& checkpoint : job.stored.checkpoints) {
      if (!checkpoint.retained() || (step && checkpoint.name.step != *step)) continue;
      checked.emplace_back(&checkpoint, find_faults(checkpoint));
    }
    StoredJob now(job.stored.folders);
    for (const auto& [checkpoint, found] : checked) {
      if (found.empty() || !has_changed(*checkpoint, now)) {
        verdicts.push_back(verdict(job.name, *checkpoint, found));
      }
    }
    if (checked.empty() || verdicts.size() > before) return;
    job.stored = std::move(now);
  }
}

void print_verify(const Json& verdicts) {
  for (const Json& each : verdicts) {
    fmt::print("job \"{}\" at step {}: {} ({}, {})\n", cell(each["job"]), cell(each["step"]),
               each["status"] == "failed" ? "FAILED" : cell(each["status"]),
               counted(each["shards"], "shard"), format_bytes(each["bytes"]));
    for (const Json& fault : each["faults"]) {
      const Json& shard = fault["shard"];
      fmt::print("  {}{}{}\n", shard.is_null() ? "" : fmt::format("shard {}: ", cell(shard)),
                 cell(fault["message"]),
                 fault["covered"] == true ? " Another copy makes up for it." : "");
    }
  }
}

}  // namespace

int verify(const Options& options) {
  const Selection& selection = options.selection;
  const std::vector<NamedJob> jobs = select_jobs(selection);
  Json verdicts = Json::array();
  for (const NamedJob& job : jobs) verify_job(job, selection.step, verdicts);
  if (verdicts.empty()) {
    if (jobs.size() == 1)
      select_checkpoint(jobs.front(), selection.step);  // It says what there is.
    throw DataError("there is no complete checkpoint to verify.");
  }
  bool ok = true;
  bool failed = false;
  for (const Json& each : verdicts) {
    ok = ok && each["ok"].get<bool>();
    failed = failed || each["status"] == "failed";
  }
  options.json ? print_json({{"ok", ok}, {"checkpoints", verdicts}}) : print_verify(verdicts);
  return ok ? 0 : static_cast<int>(failed ? ExitCode::kBadData : ExitCode::kUnavailable);
}

}  // namespace shardstep::ckpt
