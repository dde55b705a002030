#pragma once

#include <string>

#include "common/net/access.h"

namespace shardstep {

struct StatusRequest {
  /// SHARDSTEP_SERVERS if empty.
  std::string servers;
  bool json = false;
  bool watch = false;
  /// Seconds between the reports of a watch.
  double interval = 2;
  /// A file to write the timeline to, in place of a report.
  std::string timeline;
};

/// `shardstep status`. Returns 0, or the exit code of the first server that gave no answer. A watch
/// goes on until the process is ended.
int show_status(const StatusRequest& request, const Access& access);

}  // namespace shardstep
