#include "common/os/signals.h"

#include <pthread.h>

#include <cstring>
#include <system_error>
#include <thread>

#include <fmt/format.h>

#include "shardstep/error.h"

namespace shardstep {

SignalQueue take_over_signals(int extra) {
  for (const int signal : kIgnoredSignals) static_cast<void>(std::signal(signal, SIG_IGN));
  // A signal that is blocked is queued even if it is ignored.
  struct sigaction hangup {};
  sigaction(SIGHUP, nullptr, &hangup);
  return SignalQueue({SIGINT, SIGTERM, SIGQUIT, SIGXCPU, SIGALRM, SIGPWR, SIGUSR1, SIGUSR2, extra,
                      hangup.sa_handler == SIG_IGN ? extra : SIGHUP});
}

std::string signal_name(int signal) { return fmt::format("SIG{}", sigabbrev_np(signal)); }

void start_background_thread(const char* name, std::function<void()> work) {
  sigset_t all;
  sigset_t before;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  std::error_code failure;
  try {
    std::thread([name, work = std::move(work)] {
      pthread_setname_np(pthread_self(), name);
      work();
    }).detach();
  } catch (const std::system_error& error) {
    failure = error.code();
  }
  pthread_sigmask(SIG_SETMASK, &before, nullptr);
  if (failure) throw UnavailableError(fmt::format("cannot start a thread: {}.", failure.message()));
}

}  // namespace shardstep
