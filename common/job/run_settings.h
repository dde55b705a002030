#pragma once

#include <string>

#include "common/job/manifest.h"

// The settings that change a job's results, and that a resumed run may have otherwise.

namespace shardstep {

/// As "seed=0 wire=fp32". Checkpoints keep it.
std::string describe_settings(const JobSpec& spec);

/// As "seed was 0 and is now 1", for each that differs from a description. Empty if none does.
std::string changed_settings(const std::string& stored, const JobSpec& spec);

/// The sentence that tells how to begin the job again from nothing.
std::string how_to_start_afresh(const JobSpec& spec);

}  // namespace shardstep
