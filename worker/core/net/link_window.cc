#include "worker/core/net/link_window.h"

#include <algorithm>
#include <utility>

namespace shardstep {
namespace {

using namespace std::chrono_literals;

constexpr uint64_t kLargestWindow = uint64_t{256} << 20U;
/// Allows for a busy host, where a thread may wait this long for a core.
constexpr Duration kSchedulingSlack = 5ms;
/// A shorter sample would take a shaper's first burst for the link's rate.
constexpr Duration kShortestSample = 40ms;
/// A trip is forgotten after one or two of these, since routes and other traffic change.
constexpr Duration kPeriod = 10s;

}  // namespace

void LinkWindow::on_sent(uint64_t bytes, Time now) {
  if (in_flight_ == 0) last_event_ = last_idle_ = now;
  in_flight_ += bytes;
}

void LinkWindow::note_trip(Time sent, Time now) {
  const Duration trip = now - sent;
  // Any other has waited behind the window itself, which would then feed its own growth.
  if (sent == last_idle_ && now - period_began_ >= kPeriod) {
    fastest_ = {trip, fastest_[0]};
    period_began_ = now;
  }
  fastest_[0] = std::min(fastest_[0], trip);
}

void LinkWindow::on_through(uint64_t bytes, Time sent, Time now) {
  in_flight_ -= bytes;
  note_trip(sent, now);
  through_ += bytes;
  busy_ += now - std::exchange(last_event_, now);
  const Duration trip = std::min(fastest_[0], fastest_[1]);
  if (busy_ < std::max(kShortestSample, trip)) return;

  std::shift_right(rates_.begin(), rates_.end(), 1);
  rates_[0] = static_cast<double>(std::exchange(through_, 0)) / seconds(std::exchange(busy_, {}));
  double wanted = 2 * std::ranges::max(rates_) * seconds(trip + kSchedulingSlack);
  // The window itself has limited the rate, so the link may well take far more.
  if (wanted > 1.8 * static_cast<double>(size_)) wanted *= 2;
  size_ = std::max(smallest_, static_cast<uint64_t>(std::min<double>(wanted, kLargestWindow)));
}

}  // namespace shardstep
