#pragma once

#include <string>

#include "deploy/cli/status/status_report.h"

namespace shardstep {

/// A report of merge_answers(), for a terminal. Rates are taken against `earlier_jobs`, which are
/// from `elapsed` seconds before.
std::string report_lines(const Report& report, const Report& earlier_jobs, double elapsed);

}  // namespace shardstep
