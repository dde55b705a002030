#pragma once

#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "common/placement.h"
#include "server/exact_sum.h"
#include "server/job_role.h"
#include "server/roster.h"

namespace shardstep {

/// A job's one authority, as a state machine on its first server. It admits workers, turns each
/// round's commits into a decision, adds up the global norm, and says when and why the job ends.
class Coordinator final : public JobRole {
 public:
  /// `job` is the first worker's, and has been validated.
  Coordinator(JobKey key, JobSpec job, uint32_t first_rank, Effects& effects);

  /// Adds a worker, or throws why it cannot join. Before the job starts there is no telling who
  /// is right, so a disagreement then fails the job for everybody.
  void attach(Peer worker, const msg::Attach& request);

  std::vector<Peer> peers() const override;
  void on_message(Peer from, Message& message) override;
  void on_peer_lost(Peer peer, const std::string& what) override;
  std::string waiting_for() const override;

 private:
  enum class Phase { kGathering, kRunning, kEnding };

  std::optional<std::string> objection_to(const msg::Attach& request) const;
  void on_register(Peer from, const msg::Register& request);
  void on_worker_message(uint32_t rank, Message& message);
  void on_shard_message(uint32_t shard, Message& message);
  void on_commit(uint32_t rank, msg::Commit commit);
  void on_abort(uint32_t rank, const msg::Abort& abort);
  void on_partial_norm(uint32_t shard, const msg::PartialNorm& norm);
  void on_worker_lost(uint32_t rank, const std::string& what);
  void on_shard_ended(uint32_t shard);
  void decide_round();
  void fail(const Error& error);
  std::string server(uint32_t shard) const;
  std::string when() const;

  template <typename Body>
  void broadcast(const Roster& to, const Body& body) {
    for (const Peer peer : to.peers()) send(peer, body);
  }

  Placement placement_;
  uint32_t first_rank_;
  Phase phase_ = Phase::kGathering;
  Roster workers_;
  Roster shards_;
  /// The shards that every worker has opened.
  std::set<uint32_t> ready_shards_;

  uint64_t round_ = 0;
  uint64_t steps_ = 0;
  std::map<uint32_t, msg::Commit> commits_;
  /// The shards whose part of the last decided round's norm is still to come.
  std::set<uint32_t> norms_due_;
  ExactSum squares_;
  /// Why a rank left between rounds. It fails the job when another rank needs the next round.
  std::optional<Error> departure_;
};

}  // namespace shardstep
