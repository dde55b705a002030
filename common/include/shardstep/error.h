#pragma once

#include <stdexcept>
#include <string>

namespace shardstep {

/// Exit codes, as in sysexits.h.
enum class ExitCode {
  /// As for any exception of the program's own.
  kRemote = 1,
  kUsage = 64,
  kBadData = 65,
  kUnavailable = 69,
  kInternal = 70,
  kRunAgain = 75,
  kProtocol = 76,
  kAccess = 77,
  kMismatch = 78,
  /// Not in sysexits.h.
  kStopped = 79,
};

/// The base of every error that Shardstep raises.
class Error : public std::runtime_error {
 public:
  Error(ExitCode code, const std::string& text) : std::runtime_error(text), code_(code) {}

  ExitCode code() const noexcept { return code_; }
  /// What a program that stops on this error should exit with.
  int exit_code() const noexcept { return static_cast<int>(code_); }

 private:
  ExitCode code_;
};

template <ExitCode kCode>
class CodedError : public Error {
 public:
  explicit CodedError(const std::string& text) : Error(kCode, text) {}
};

/// A bad argument, setting or call. Unless another worker made it, the job is still usable.
using UsageError = CodedError<ExitCode::kUsage>;
/// A file is missing, damaged or not what it should be.
using DataError = CodedError<ExitCode::kBadData>;
/// Something that the job needs is not there: a server, a rank, a port, memory.
using UnavailableError = CodedError<ExitCode::kUnavailable>;
/// A process of a running job died or fell silent. Running the job again may succeed.
using PeerLostError = CodedError<ExitCode::kRunAgain>;
/// A peer sent something that the protocol does not allow.
using ProtocolError = CodedError<ExitCode::kProtocol>;
/// A server does not accept this process's token or key, or lack of one.
using AccessError = CodedError<ExitCode::kAccess>;
/// Workers disagree: on the model, the cluster, a hyperparameter or the next call.
using MismatchError = CodedError<ExitCode::kMismatch>;
/// `shardstep jobs stop` has saved the job and ended its run.
using StoppedError = CodedError<ExitCode::kStopped>;
/// A remote module raised an exception. Its host goes on serving.
using RemoteError = CodedError<ExitCode::kRemote>;

/// Throws `error` as the type that goes with its code.
[[noreturn]] void throw_typed(const Error& error);

}  // namespace shardstep
