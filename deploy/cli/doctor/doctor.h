#pragma once

#include <string>

#include "common/net/access.h"

namespace shardstep {

struct DoctorRequest {
  /// SHARDSTEP_SERVERS if empty. Without either, only this host is checked.
  std::string servers;

  /// The interpreter that workers will use.
  std::string python = "python3";
  bool skips_python = false;
  bool skips_rate = false;
  bool json = false;
};

/// `shardstep doctor`. Returns 0, or the exit code of the first check that failed.
int run_doctor(const DoctorRequest& request, const Access& access);

}  // namespace shardstep
