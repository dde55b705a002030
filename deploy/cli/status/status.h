#pragma once

#include <functional>
#include <string>

#include "common/net/address.h"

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

/// Gives a server's status_json() or timeline_json(), or throws Error. It is called for all the
/// servers at once, each on its own thread.
using AskStatus = std::function<std::string(const Address&, bool timeline)>;

/// `shardstep status`. Returns 0, or the exit code of the first server that gave no answer. A watch
/// goes on until the process is ended.
int show_status(const StatusRequest& request, const AskStatus& ask);

}  // namespace shardstep
