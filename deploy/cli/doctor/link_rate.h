#pragma once

#include "common/net/server_connection.h"

namespace shardstep {

/// The shortest of a few.
Duration measure_round_trip(ServerConnection& server);

/// Bytes a second over one connection, measured for about a second and a half. The server sends
/// back all that it gets, so this is the rate of the slower direction. A server from before
/// kRevisionOfReplicas sends nothing back, and then it is the rate towards it. Throws
/// UnavailableError.
double measure_rate(ServerConnection& server, Duration round_trip);

}  // namespace shardstep
