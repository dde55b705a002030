#pragma once

#include <string>
#include <vector>

namespace shardstep {

/// What all the jobs of a run can go on without.
struct Resilience {
  bool outlives_a_worker = false;
  bool outlives_a_server = false;
};

/// Asks the servers, since a script may have settings that no flag tells of. One that does not
/// answer is passed over, and with no job to be seen the run outlives nothing.
Resilience ask_resilience(const std::vector<std::string>& servers);

}  // namespace shardstep
