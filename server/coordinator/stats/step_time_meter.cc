#include "server/coordinator/stats/step_time_meter.h"

#include <algorithm>
#include <cmath>

#include <fmt/format.h>

#include "common/net/address.h"

namespace shardstep {
namespace {

/// In this many seconds a measurement's weight falls to 1/e.
constexpr double kMemorySeconds = 5;
/// A smaller share of a step is not worth advice.
constexpr double kWorthAdvice = 0.2;
constexpr uint64_t kAlwaysClipped = 8;

bool is_on_one_host(const JobSpec& spec) {
  return std::all_of(spec.addresses.begin(), spec.addresses.end(), [](const std::string& address) {
    return address.starts_with("[::1]") || is_loopback(address.substr(0, address.rfind(':')));
  });
}

}  // namespace

void StepTimeMeter::Recent::add(double seconds, Time now) {
  value_ = at(now) + seconds;
  time_ = now;
}

double StepTimeMeter::Recent::at(Time now) const {
  return value_ * std::exp(-std::max(seconds(now - time_), 0.0) / kMemorySeconds);
}

void StepTimeMeter::Share::update(int64_t count_us, Time now) {
  if (last_) {
    const double passed = seconds(now - last_->second);
    const double counted =
        (static_cast<double>(count_us) - static_cast<double>(last_->first)) / 1e6;
    counted_.add(counted, now);
    passed_.add(passed, now);
  }
  last_ = {count_us, now};
}

void StepTimeMeter::on_activity(uint32_t seat, uint32_t rank, std::string label,
                                const msg::Activity& activity, Time now) {
  Worker& worker = workers_[seat];
  worker.rank = rank;
  worker.label = std::move(label);
  worker.computing.update(activity.computing_us, now);
}

void StepTimeMeter::on_shard_busy(uint32_t shard, int64_t busy_us, Time now) {
  shards_[shard].update(busy_us, now);
}

void StepTimeMeter::on_wait_for_others(double seconds, std::optional<uint32_t> last, Time now) {
  waits_for_others_.add(seconds, now);
  if (const auto worker = last ? workers_.find(*last) : workers_.end(); worker != workers_.end())
    worker->second.awaited.add(seconds, now);
}

std::optional<StepTime> StepTimeMeter::measure(const JobSpec& spec, size_t links,
                                               double steps_per_second, Time now) const {
  double span = 0;
  double computing = 0;
  for (const auto& [seat, worker] : workers_) {
    span += worker.computing.span(now);
    computing += worker.computing.value(now) * worker.computing.span(now);
  }
  if (span <= 0 || steps_per_second <= 0) return std::nullopt;
  computing /= span;

  // The coordinator sees when commits come, but not when collectives do.
  const auto lateness = [&](const Worker& worker) {
    return reduces(spec) ? worker.computing.value(now) - computing : worker.awaited.at(now) / span;
  };
  const Worker& latest =
      std::max_element(workers_.begin(), workers_.end(), [&](const auto& a, const auto& b) {
        return lateness(a.second) < lateness(b.second);
      })->second;
  const double others = reduces(spec) ? lateness(latest) : waits_for_others_.at(now) / span;
  double busy = 0;
  for (const auto& [index, shard] : shards_) busy = std::max(busy, shard.value(now));
  const double saving = held_back_.at(now) * static_cast<double>(workers_.size()) / span;

  double rest = 1;
  const auto take = [&](double share) {
    share = std::clamp(share, 0.0, rest);
    rest -= share;
    return share / steps_per_second;
  };
  StepTime time{.compute = take(computing),
                .other_workers = take(others),
                .checkpoints = take(saving),
                .servers = take(busy),
                .link = take(1)};
  if (others >= kWorthAdvice / 2 && lateness(latest) > 0.7 * others) {
    time.slow_rank = latest.rank;
    time.slow_worker = latest.label;
  }
  advise(spec, links, time);
  return time;
}

void StepTimeMeter::advise(const JobSpec& spec, size_t links, StepTime& time) const {
  const double most = std::max({time.other_workers, time.checkpoints, time.servers, time.link});
  if (most < kWorthAdvice * time.total()) return;
  if (most == time.other_workers) {
    const char* cure = is_open(spec) ? "More slots would keep the faster ones busy."
                                     : "Even out the work, or let the faster take more: slots=.";
    time.advice = time.slow_rank ? fmt::format("the others wait for {}. {}", time.slow_worker, cure)
                                 : fmt::format("the workers wait for one another. {}", cure);
  } else if (most == time.checkpoints) {
    time.advice = "steps wait for checkpoints. Raise checkpoint_every, or use faster disks.";
  } else if (most == time.servers) {
    time.advice = "the servers' arithmetic is the limit. Raise their --threads, or add servers.";
  } else if (is_on_one_host(spec)) {
    time.advice = "copies and messages on this host are the limit. Take larger batches.";
  } else if (clipped_in_a_row_ >= kAlwaysClipped) {
    time.is_clip_bound = !is_open(spec);
    time.advice = fmt::format(
        "every step is clipped, so its weights cannot come down while its gradients go up. {}",
        is_open(spec) ? "A higher max_norm would be faster." : "step_on=\"workers\" is faster.");
  } else if (spec.addresses.size() < links) {
    time.advice = fmt::format(
        "each server's link carries {:.1f} times what a worker's does. Add servers, up to {}.",
        static_cast<double>(links) / static_cast<double>(spec.addresses.size()), links);
  } else if (!reduces(spec) && !is_open(spec) && time.compute >= kWorthAdvice * time.total()) {
    time.advice =
        "no weight comes down until backward has ended. With step_on=\"workers\" the links work "
        "both ways during it.";
  } else if (!rounds_gradients(spec) && !is_process_group(spec)) {
    time.advice =
        "the links are the limit. wire=\"bf16\" halves what they carry, and \"int8\" quarters it.";
  } else {
    time.advice = "the links are the limit. Take larger batches, or accumulate under no_sync().";
  }
}

}  // namespace shardstep
