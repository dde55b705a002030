#pragma once

#include <string>
#include <utility>
#include <vector>

#include "common/message.h"
#include "server/effects.h"

namespace shardstep {

/// What a server's two parts in a job, Coordinator and Shard, have in common. Node watches their
/// peers for them, and drops them once they are finished.
class JobRole {
 public:
  JobRole(JobKey key, JobSpec spec, Effects& effects)
      : key_(key), spec_(std::move(spec)), effects_(effects) {}
  JobRole(const JobRole&) = delete;
  JobRole& operator=(const JobRole&) = delete;
  virtual ~JobRole() = default;

  JobKey key() const { return key_; }
  const JobSpec& spec() const { return spec_; }
  bool finished() const { return finished_; }

  virtual std::vector<Peer> peers() const = 0;
  /// Throws ProtocolError if the sender is at fault.
  virtual void on_message(Peer from, Message& message) = 0;
  /// `what` completes "the peer ...". Does nothing if `peer` is not one of peers().
  virtual void on_peer_lost(Peer peer, const std::string& what) = 0;
  /// What heartbeats tell the peers.
  virtual std::string waiting_for() const { return {}; }

 protected:
  template <typename Body>
  void send(Peer to, Body body, Bytes payload = {}) {
    effects_.sends.push_back({to, Message(key_, std::move(body), std::move(payload))});
  }
  void note(const std::string& text) { effects_.notes.push_back({false, labelled(text)}); }
  void warn(const std::string& text) { effects_.notes.push_back({true, labelled(text)}); }
  std::string labelled(const std::string& text) const { return job_label(spec_) + ": " + text; }
  Effects& effects() { return effects_; }
  void set_finished() { finished_ = true; }

 private:
  JobKey key_;
  JobSpec spec_;
  Effects& effects_;
  bool finished_ = false;
};

}  // namespace shardstep
