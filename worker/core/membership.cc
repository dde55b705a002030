#include "worker/core/membership.h"

#include <thread>

#include <fmt/format.h>

namespace shardstep {
namespace {

constexpr std::chrono::milliseconds kPauseBetweenAttempts(20);

}  // namespace

Membership::Membership(const Settings& settings, msg::Attach request,
                       std::shared_ptr<const Placement> placement, Session::Hooks hooks)
    : settings_(settings),
      request_(std::move(request)),
      placement_(std::move(placement)),
      hooks_(std::move(hooks)),
      session_(connect()) {
  // Starting afresh from this worker's weights would pass for the job going on.
  request_.spec->resume = Resume::Must;
}

std::unique_ptr<Session> Membership::connect() const {
  for (Time give_up = Time::max();;) {
    try {
      return std::make_unique<Session>(settings_, request_, placement_, hooks_);
    } catch (const PeerLostError&) {
      give_up = std::min(give_up, Clock::now() + timeout_of(*request_.spec));
      if (!is_open(*request_.spec) || Clock::now() > give_up) throw;
    }
    hooks_.check_interrupt();
    std::this_thread::sleep_for(kPauseBetweenAttempts);
  }
}

bool Membership::attempt(const std::function<void()>& work) {
  session_->check_open();
  try {
    work();
    return true;
  } catch (const PeerLostError& error) {
    if (!on_rejoin_ || !session_->is_over()) throw;
    say(fmt::format("{} Rank {} joins the job again.", error.what(), settings_.rank));
    try {
      hooks_.settle();
      session_ = connect();
    } catch (const UnavailableError& absence) {
      throw PeerLostError(fmt::format("{} Then {}", error.what(), absence.what()));
    }
  }
  on_rejoin_(session_->start());
  return false;
}

}  // namespace shardstep
