#include "server/coordinator/stats/run_stats.h"

#include <algorithm>

namespace shardstep {
namespace {

constexpr size_t kSpansKept = 16'384;
constexpr std::chrono::seconds kRateWindow(10);
constexpr std::chrono::milliseconds kMarkInterval(250);

/// A worker's word for a time, in a range where sums cannot overflow.
int64_t plausible(int64_t microseconds) {
  return std::clamp<int64_t>(microseconds, 0, INT64_MAX / 4);
}

}  // namespace

void RunStats::on_worker(uint32_t seat, const msg::Attach& request, Time now) {
  workers_[seat] = {{.seat = seat, .rank = request.rank, .name = request.name}, now};
}

std::string RunStats::label_of(uint32_t seat) const {
  const auto found = workers_.find(seat);
  if (found == workers_.end()) return worker_label(seat, {});
  return worker_label(found->second.first.rank, found->second.first.name);
}

void RunStats::on_worker_gone(uint32_t seat, bool is_lost) {
  workers_.erase(seat);
  if (is_lost) ++totals_.workers_lost;
}

void RunStats::on_activity(uint32_t seat, const msg::Activity& activity, Time now) {
  auto& [worker, heard] = workers_[seat];
  heard = now;
  worker.process = activity.process.substr(0, limits::kNameBytes);
  worker.compute_seconds = static_cast<double>(plausible(activity.computing_us)) / 1e6;
  worker.wait_seconds = static_cast<double>(plausible(activity.waiting_us)) / 1e6;
  worker.waiting = activity.waiting;
  for (const wire::Stretch& stretch : activity.stretches) {
    const int64_t start = microseconds(now) - plausible(stretch.age_us());
    const int64_t end = std::min(start + plausible(stretch.duration_us()), microseconds(now));
    if (end <= 0) continue;
    add({stretch.waiting() ? Span::Kind::kWait : Span::Kind::kCompute, seat, stretch.step(),
         plausible(start), end - plausible(start)});
  }
}

void RunStats::on_step(uint64_t step, bool skipped, Time now, uint64_t count) {
  add({Span::Kind::kStep, 0, step, microseconds(last_step_),
       microseconds(now) - microseconds(last_step_)});
  last_step_ = now;
  steps_ += count;
  if (skipped) ++totals_.skipped_steps;
  if (marks_.empty() || now - marks_.back().first >= kMarkInterval)
    marks_.emplace_back(now, steps_);
  while (marks_.size() > 1 && now - marks_[1].first > kRateWindow) marks_.pop_front();
}

void RunStats::on_checkpoint(const CheckpointStatus& checkpoint, Time now) {
  totals_.checkpoint = checkpoint;
  if (checkpoint.time_ms == 0) return;
  const auto duration = static_cast<int64_t>(checkpoint.seconds * 1e6);
  add({Span::Kind::kCheckpoint, 0, checkpoint.step, microseconds(now) - duration, duration});
}

double RunStats::steps_per_second(Time now) const {
  if (marks_.empty() || last_step_ <= marks_.front().first) return 0;
  const auto steps = static_cast<double>(steps_ - marks_.front().second);
  const double taken = seconds(last_step_ - marks_.front().first);
  // Once a step is overdue the rate falls, and it is 0 when that is long past doubt.
  const double overdue = std::max(0.0, seconds(now - last_step_) - taken / steps);
  const bool stalled = overdue > std::max(seconds(kRateWindow), 2 * taken / steps);
  return stalled ? 0 : steps / (taken + overdue);
}

CoordinatorStatus RunStats::status(const PeerTable& workers, bool with_timeline, Time now) const {
  CoordinatorStatus status = totals_;
  status.seconds_since_step = seconds(now - last_step_);
  status.steps_per_second = steps_per_second(now);
  for (const auto& [seat, worker] : workers_) {
    if (!workers.at(seat)) continue;
    status.workers.emplace_back(worker.first).silent_seconds = seconds(now - worker.second);
  }
  if (with_timeline) status.timeline.assign(timeline_.begin(), timeline_.end());
  return status;
}

int64_t RunStats::microseconds(Time time) const {
  return std::chrono::duration_cast<std::chrono::microseconds>(time - start_).count();
}

void RunStats::add(const Span& span) {
  if (timeline_.size() == kSpansKept) timeline_.pop_front();
  timeline_.push_back(span);
}

}  // namespace shardstep
