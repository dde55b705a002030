#pragma once

#include <string>

#include "server/protocol/status.h"

// The public formats of a server's status, which docs/reference/monitoring.md describes. Each is
// valid whatever bytes the names hold.

namespace shardstep {

/// Goes up when a field of status_json() is removed or changes its meaning.
constexpr int kStatusFormat = 1;

/// One line of ASCII.
std::string status_json(const ServerStatus& status);

/// Chrome's trace events, which Perfetto opens.
std::string timeline_json(const ServerStatus& status);

/// Prometheus's text format. It adds the memory and the open files of this process.
std::string metrics_text(const ServerStatus& status);

}  // namespace shardstep
