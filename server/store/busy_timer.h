#pragma once

#include <cstddef>

#include "common/base/clock.h"

namespace shardstep {

/// Adds up the time in which any task was queued or running.
class BusyTimer {
 public:
  void begin(Time now) {
    if (tasks_++ == 0) since_ = now;
  }
  void end(Time now) {
    if (--tasks_ == 0) total_ += now - since_;
  }
  Duration total(Time now) const { return total_ + (tasks_ > 0 ? now - since_ : Duration()); }

 private:
  size_t tasks_ = 0;
  Time since_;
  Duration total_{};
};

}  // namespace shardstep
