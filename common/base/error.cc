#include "shardstep/error.h"

#include "common/base/expect.h"

namespace shardstep {

void throw_typed(const Error& error) {
  switch (error.code()) {
    case ExitCode::kUsage:
      throw UsageError(error.what());
    case ExitCode::kBadData:
      throw DataError(error.what());
    case ExitCode::kUnavailable:
      throw UnavailableError(error.what());
    case ExitCode::kRunAgain:
      throw PeerLostError(error.what());
    case ExitCode::kProtocol:
      throw ProtocolError(error.what());
    case ExitCode::kAccess:
      throw AccessError(error.what());
    case ExitCode::kMismatch:
      throw MismatchError(error.what());
    case ExitCode::kStopped:
      throw StoppedError(error.what());
    case ExitCode::kRemote:
      throw RemoteError(error.what());
    case ExitCode::kInternal:
      break;
  }
  throw Error(ExitCode::kInternal, error.what());
}

void expect(bool condition, const char* what) {
  if (!condition) throw ProtocolError(std::string("protocol error: ") + what + ".");
}

}  // namespace shardstep
