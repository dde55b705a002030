#pragma once

namespace shardstep {

/// Throws ProtocolError with `what` unless `condition` holds.
void expect(bool condition, const char* what);

}  // namespace shardstep
