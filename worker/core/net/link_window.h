#pragma once

#include <array>
#include <cstdint>

#include "common/base/clock.h"

namespace shardstep {

/// How many bytes may be on their way to one shard: twice what the link has of late carried in an
/// unhindered round trip. More would only wait in queues, where it holds up commits and other
/// workers' chunks, and where nothing can replace it.
class LinkWindow {
 public:
  /// So many chunks or pieces keep a pipeline of up, step and down full on the shortest link.
  static constexpr uint64_t kFewestMessages = 4;

  explicit LinkWindow(uint64_t smallest) : smallest_(smallest), size_(smallest) {}

  void on_sent(uint64_t bytes, Time now);
  /// So many bytes are through, the last of which were sent at `sent`.
  void on_through(uint64_t bytes, Time sent, Time now);

  uint64_t size() const { return size_; }
  uint64_t in_flight() const { return in_flight_; }

 private:
  void note_trip(Time sent, Time now);

  uint64_t smallest_;
  uint64_t size_;
  uint64_t in_flight_ = 0;

  /// The fastest trips of this period and of the one before.
  std::array<Duration, 2> fastest_{Duration::max(), Duration::max()};
  Time period_began_;
  /// When it last sent with nothing in flight.
  Time last_idle_;

  // The rate is sampled over stretches in which something was in flight.
  Time last_event_;
  Duration busy_{};
  uint64_t through_ = 0;
  /// In bytes a second, the newest first.
  std::array<double, 4> rates_{};
};

}  // namespace shardstep
