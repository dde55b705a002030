#include "common/net/host_lookup.h"

#include <arpa/inet.h>
#include <netdb.h>

#include <array>
#include <atomic>
#include <thread>

#include "common/os/signals.h"

namespace shardstep {

bool is_numeric_host(const std::string& host) {
  in_addr parsed{};
  return host.find(':') != std::string::npos || inet_pton(AF_INET, host.c_str(), &parsed) == 1;
}

std::optional<std::string> resolve(const std::string& host) {
  for (const int family : {AF_INET, AF_INET6}) {
    const addrinfo hints{.ai_family = family, .ai_socktype = SOCK_STREAM};
    addrinfo* found = nullptr;
    if (getaddrinfo(host.c_str(), nullptr, &hints, &found) != 0) continue;
    std::array<char, NI_MAXHOST> numeric{};
    const int failed = getnameinfo(found->ai_addr, found->ai_addrlen, numeric.data(),
                                   numeric.size(), nullptr, 0, NI_NUMERICHOST);
    freeaddrinfo(found);
    if (failed == 0) return numeric.data();
  }
  return std::nullopt;
}

struct HostLookup::State {
  WakeupFd wakeup;
  std::optional<std::string> result;
  std::atomic<bool> is_done = false;
};

HostLookup::HostLookup(std::string host, Duration delay) : state_(std::make_shared<State>()) {
  // The thread holds no descriptor while it waits for the resolver.
  start_background_thread("shardstep-dns",
                          [wanted = std::weak_ptr(state_), host = std::move(host), delay] {
                            std::this_thread::sleep_for(delay);
                            if (wanted.expired()) return;
                            auto result = resolve(host);
                            const auto state = wanted.lock();
                            if (!state) return;
                            state->result = std::move(result);
                            state->is_done = true;
                            state->wakeup.ring();
                          });
}

int HostLookup::fd() const { return state_->wakeup.fd(); }

bool HostLookup::is_done() const { return state_->is_done; }

std::optional<std::string> HostLookup::result() const { return state_->result; }

}  // namespace shardstep
