#pragma once

#include <map>
#include <vector>

#include "worker/core/net/client_events.h"

namespace shardstep {

/// By table. The ids may be in any order, and may repeat.
using WantedRows = std::map<uint32_t, std::vector<int64_t>>;

/// Asks for each id once. Throws UsageError if that is more than one lookup may ask.
Lookups make_lookups(const JobSpec& spec, WantedRows wanted, bool deferred);

/// What `lookups` ask for.
WantedRows wanted_by(const Lookups& lookups);

}  // namespace shardstep
