#include <algorithm>
#include <map>

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <nlohmann/json.hpp>

#include "server/monitoring/reports.h"

namespace shardstep {
namespace {

constexpr uint64_t kStepTrack = 1;
constexpr uint64_t kCheckpointTrack = 2;
constexpr uint64_t kFirstWorkerTrack = 3;

uint64_t track_of(const Span& span) {
  if (span.kind == Span::Kind::kStep) return kStepTrack;
  return span.kind == Span::Kind::kCheckpoint ? kCheckpointTrack : kFirstWorkerTrack + span.seat;
}

std::string track_name(uint64_t track, const CoordinatorStatus& job) {
  if (track == kStepTrack) return "steps";
  if (track == kCheckpointTrack) return "checkpoints";
  const uint64_t seat = track - kFirstWorkerTrack;
  for (const WorkerStatus& worker : job.workers) {
    if (worker.seat == seat)
      return fmt::format("{} ({})", worker_label(worker.rank, worker.name), worker.process);
  }
  return fmt::format("seat {} (gone)", seat);
}

std::string_view span_name(const Span& span) {
  if (span.kind == Span::Kind::kCompute) return "compute";
  if (span.kind == Span::Kind::kWait) return "wait";
  return span.kind == Span::Kind::kStep ? "step" : "checkpoint";
}

std::string naming_event(std::string_view what, size_t process, uint64_t track,
                         const std::string& name) {
  return fmt::format(
      R"({{"ph":"M","name":"{}","pid":{},"tid":{},"args":{{"name":{}}}}})", what, process, track,
      nlohmann::json(name).dump(-1, ' ', true, nlohmann::json::error_handler_t::replace));
}

}  // namespace

std::string timeline_json(const ServerStatus& status) {
  std::vector<std::string> events;
  size_t process = 0;
  // Perfetto takes a thread's number to be unique across processes, and a thread that has the
  // number of its process to be the main one.
  uint64_t thread = 0;
  for (const JobStatus& job : status.jobs) {
    if (!job.coordinator) continue;
    process = ++thread;
    events.push_back(naming_event("process_name", process, thread, job.name));
    std::map<uint64_t, std::vector<Span>> tracks;
    for (const Span& span : job.coordinator->timeline) tracks[track_of(span)].push_back(span);
    for (auto& [track, spans] : tracks) {
      events.push_back(
          naming_event("thread_name", process, ++thread, track_name(track, *job.coordinator)));
      std::stable_sort(spans.begin(), spans.end(),
                       [](const Span& a, const Span& b) { return a.start_us < b.start_us; });
      int64_t end = 0;
      for (const Span& span : spans) {
        // Perfetto drops a slice that partly overlaps the one before it.
        const int64_t start = std::max(span.start_us, end);
        end = std::max(start, span.start_us + span.duration_us);
        events.push_back(fmt::format(
            R"({{"ph":"X","name":"{}","pid":{},"tid":{},"ts":{},"dur":{},"args":{{"step":{}}}}})",
            span_name(span), process, thread, start, end - start, span.step));
      }
    }
  }
  return fmt::format(R"({{"displayTimeUnit":"ms","traceEvents":[{}]}})", fmt::join(events, ",\n"));
}

}  // namespace shardstep
