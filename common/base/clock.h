#pragma once

#include <chrono>

namespace shardstep {

/// State machines are told the time. Only their shells call Clock::now().
using Clock = std::chrono::steady_clock;
using Time = Clock::time_point;
using Duration = Clock::duration;

inline double seconds(Duration duration) { return std::chrono::duration<double>(duration).count(); }

}  // namespace shardstep
