#pragma once

#include <functional>
#include <memory>

#include "worker/core/session/session.h"

namespace shardstep {

/// A worker's place in a job, over as many Sessions as that takes. In an open job, whatever is lost
/// (a connection, a server, the worker's own seat), the cure is to attach again.
class ReconnectingSession {
 public:
  /// Returns when the job has started. The first two must outlive it.
  ReconnectingSession(Network& network, const Settings& settings, msg::Attach request,
                      std::shared_ptr<const Placement> placement, Session::Hooks hooks);

  Session& session() const { return *session_; }

  /// From now on attempt() rejoins, and then calls this.
  void allow_rejoining(std::function<void(const msg::Started&)> on_rejoin) {
    on_rejoin_ = std::move(on_rejoin);
  }
  /// The worker has had a turn, so the job has a checkpoint. Until that is sure, a lost session may
  /// have been the end of the job, and attempt() throws.
  void confirm() { confirmed_ = true; }
  /// Runs `work`, and returns false if the session was lost during it and a new one has begun.
  bool attempt(const std::function<void()>& work);
  /// Runs a part of the job's creation, and returns false if an open job's session was lost during
  /// it. A new one has then begun, in which the job may have to be created again.
  bool attempt_creation(const std::function<void()>& work);
  /// Attempts `work` until it succeeds.
  void insist(const std::function<void()>& work) {
    while (!attempt(work)) {
    }
  }

 private:
  std::unique_ptr<Session> connect() const;
  void reconnect(const PeerLostError& cause, Resume resume);
  bool has_checkpoint() const;

  Network& network_;
  const Settings& settings_;
  msg::Attach request_;
  std::shared_ptr<const Placement> placement_;
  Session::Hooks hooks_;
  std::unique_ptr<Session> session_;
  std::function<void(const msg::Started&)> on_rejoin_;
  bool confirmed_ = false;
};

}  // namespace shardstep
