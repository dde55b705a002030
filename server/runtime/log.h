#pragma once

#include <string>

#include "common/base/clock.h"

namespace shardstep {

/// Sends spdlog's default logger to standard error, as plain lines or one JSON object a line. It
/// goes through the OutputQueue, so logging never waits for a reader.
void start_log(bool as_json, const std::string& level);

/// For warnings that any peer can cause, and that must not fill a disk.
class ThrottledLog {
 public:
  void warn(const std::string& text);

 private:
  Time period_end_;
  int count_ = 0;
};

/// Tells systemd, if that has started this process and is listening.
void notify_service_manager(std::string_view state);

}  // namespace shardstep
