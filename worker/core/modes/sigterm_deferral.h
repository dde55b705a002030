#pragma once

namespace shardstep {

/// While one lives, a SIGTERM that would have ended the process at once ends it only after a grace
/// period, or at die(). If the program handles or ignores the signal, this does nothing.
class SigtermDeferral {
 public:
  explicit SigtermDeferral(double grace_seconds);
  SigtermDeferral(const SigtermDeferral&) = delete;
  SigtermDeferral& operator=(const SigtermDeferral&) = delete;
  /// The process's last one dies, if the signal has come.
  ~SigtermDeferral();

  static bool is_pending();
  /// Ends the process as the signal would have.
  [[noreturn]] static void die();

 private:
  /// The process that counts this one, or 0.
  int process_ = 0;
};

}  // namespace shardstep
