#include "worker/core/session/reconnecting_session.h"

#include <fmt/format.h>

namespace shardstep {
namespace {

constexpr std::chrono::milliseconds kPauseBetweenAttempts(20);

}  // namespace

ReconnectingSession::ReconnectingSession(Network& network, const Settings& settings,
                                         msg::Attach request,
                                         std::shared_ptr<const Placement> placement,
                                         Session::Hooks hooks)
    : network_(network),
      settings_(settings),
      request_(std::move(request)),
      placement_(std::move(placement)),
      hooks_(std::move(hooks)),
      session_(connect()),
      confirmed_(has_checkpoint()) {}

bool ReconnectingSession::has_checkpoint() const {
  // A replicated job may be resumed from memory before it has had one.
  const msg::Started& start = session_->start();
  return start.progress->steps > 0 ||
         (start.origin == Origin::Resumed && !is_replicated(*request_.spec));
}

std::unique_ptr<Session> ReconnectingSession::connect() const {
  for (Time give_up = Time::max();;) {
    try {
      return std::make_unique<Session>(network_, settings_, request_, placement_, hooks_);
    } catch (const PeerLostError&) {
      give_up = std::min(give_up, network_.now() + timeout_of(*request_.spec));
      if (!is_open(*request_.spec) || network_.now() > give_up) throw;
    }
    hooks_.check_interrupt();
    network_.sleep(kPauseBetweenAttempts);
  }
}

void ReconnectingSession::reconnect(const PeerLostError& cause, Resume resume) {
  say(fmt::format("{} Now {} reconnects to the job.", cause.what(), settings_.label()));
  request_.spec->resume = resume;
  if (const auto& moved = session_->start().moved) follow_move(*moved, *request_.spec, request_);
  try {
    hooks_.settle();
    session_ = connect();
  } catch (const UnavailableError& absence) {
    throw PeerLostError(fmt::format("{} Then {}", cause.what(), absence.what()));
  }
}

bool ReconnectingSession::attempt(const std::function<void()>& work) {
  session_->check_open();
  try {
    work();
    return true;
  } catch (const PeerLostError& error) {
    if (!on_rejoin_ || !confirmed_ || !session_->is_over()) throw;
    // Starting afresh from this worker's weights would pass for the job going on.
    reconnect(error, Resume::Must);
  }
  on_rejoin_(session_->start());
  return false;
}

bool ReconnectingSession::attempt_creation(const std::function<void()>& work) {
  try {
    work();
    return true;
  } catch (const PeerLostError& error) {
    if (!is_open(*request_.spec) || confirmed_ || !session_->is_over()) throw;
    // A checkpoint that is there now is this job's own first, which "never" would refuse.
    reconnect(error, settings_.resume == Resume::Must ? Resume::Must : Resume::Allow);
  }
  confirmed_ = has_checkpoint();
  return false;
}

}  // namespace shardstep
