#pragma once

#include <string>
#include <vector>

#include <nlohmann/json.hpp>

namespace shardstep {

using Report = nlohmann::ordered_json;

struct ServerAnswer {
  std::string address;
  /// Null unless the code is 0.
  Report report;
  int code = 0;
  std::string error;
};

/// What `shardstep status --json` prints: the servers, and each job once with all their views of
/// it.
Report merge_answers(const std::vector<ServerAnswer>& answers);

}  // namespace shardstep
