#pragma once

#include <functional>
#include <string>

#include "shardstep/error.h"

namespace shardstep {

/// The result of one of the doctor's checks.
struct Finding {
  enum class Level {
    kOk,
    /// A job would run, but slower or less safely than it could.
    kWarning,
    /// A job would not run.
    kFailure,
  };

  Level level = Level::kOk;
  std::string check;
  std::string detail;
  /// What to change. Every warning and failure has one.
  std::string remedy;
  /// What the command exits with, if this is its first failure.
  ExitCode code = ExitCode::kUnavailable;
};

using OnFinding = std::function<void(const Finding&)>;

}  // namespace shardstep
