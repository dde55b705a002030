#include "worker/core/net/push_queue.h"

#include <algorithm>

namespace shardstep {
namespace {

constexpr uint64_t kLargestWindow = uint64_t{256} << 20U;
/// Allows for a busy host, where a thread may wait this long for a core.
constexpr std::chrono::milliseconds kSchedulingSlack(5);
/// Backward often gives less than the link could take, so a low rate is believed only slowly.
constexpr double kRateDecay = 0.98;

}  // namespace

PushQueue::PushQueue(uint64_t chunk_bytes)
    : smallest_window_(4 * chunk_bytes), window_(2 * smallest_window_) {}

void PushQueue::add(OutgoingChunk chunk, bool urgent) {
  const std::pair place(!urgent, chunk.chunk);
  waiting_.insert_or_assign(place, std::move(chunk));
}

std::optional<PushQueue::Departure> PushQueue::take(Time now) {
  // Without a marker on its way no credit would ever come.
  if (waiting_.empty() || (sent_ - arrived_ >= window_ && !markers_.empty())) return std::nullopt;
  Departure departure{std::move(waiting_.extract(waiting_.begin()).mapped())};
  sent_ += departure.chunk.payload.size();
  departure.wants_credit = sent_ - marked_ >= window_ / 4;
  if (departure.wants_credit) {
    marked_ = sent_;
    markers_.push_back({now, sent_, arrived_});
  }
  return departure;
}

void PushQueue::credit(Time now) {
  if (markers_.empty()) return;
  const Marker marker = markers_.front();
  markers_.pop_front();
  arrived_ = marker.sent;
  const Duration trip = std::max(now - marker.time, Duration(1));
  fastest_trip_ = std::min(fastest_trip_, trip);
  rate_ =
      std::max(rate_ * kRateDecay, static_cast<double>(arrived_ - marker.arrived) / seconds(trip));
  const double wanted =
      std::min<double>(2 * rate_ * seconds(fastest_trip_ + kSchedulingSlack), kLargestWindow);
  window_ = std::max(smallest_window_, static_cast<uint64_t>(wanted));
}

}  // namespace shardstep
