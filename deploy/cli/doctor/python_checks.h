#pragma once

#include <string>

#include "deploy/cli/doctor/finding.h"

namespace shardstep {

/// Checks the package, torch and CUDA as the interpreter `python` has them, by running the
/// package's `_doctor` module in it.
void check_python(const std::string& python, const OnFinding& report);

}  // namespace shardstep
