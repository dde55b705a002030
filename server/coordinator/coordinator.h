#pragma once

#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "server/coordinator/fixed_rounds.h"
#include "server/coordinator/host_survey.h"
#include "server/coordinator/open_job_rounds.h"
#include "server/coordinator/restore_coordinator.h"
#include "server/protocol/job_state_machine.h"

namespace shardstep {

/// A job's one authority for one run, as a state machine on its first server. It admits workers,
/// has the job restored, leaves its steps to Rounds, and sees it saved however the run ends.
class Coordinator final : public JobStateMachine {
 public:
  /// `first` is the first worker's request, whose job has been validated.
  Coordinator(ServerContext& server, Epoch epoch, const msg::Attach& first);

  /// Adds a worker, or throws why it cannot join. Before the job starts there is no telling who
  /// is right, so a disagreement then fails the job for everybody.
  void attach(Peer worker, const msg::Attach& request);
  /// Ends the run for its workers, and saves what there is.
  void stop(const Error& why);
  /// The same, for StopJob. Workers do not come back from it. It may be called again and again.
  msg::Stopping stop_on_request();
  /// Nothing before the job has started.
  std::optional<uint64_t> current_step() const {
    return scheduler_ ? std::optional(steps()) : std::nullopt;
  }
  /// Whether the run is over but for a checkpoint that fails.
  bool stuck() const { return phase_ == Phase::kSaving && !scheduler_->error().empty(); }
  /// Whether it is an open job that waits for a worker.
  bool deserted() const {
    return open_rounds_ && phase_ == Phase::kRunning && context_.workers.seated() == 0;
  }
  /// Ends the run without saving.
  void abandon(const Error& why);

  void on_heartbeat(Peer from, const msg::Heartbeat& heartbeat);
  CoordinatorStatus status(bool with_timeline, Time now) const;

  std::vector<Peer> peers() const override;
  void on_message(Peer from, Message& message) override;
  void on_peer_lost(Peer peer, const std::string& what) override;
  void on_tick() override;
  msg::Heartbeat heartbeat() const override;

 private:
  enum class Phase { kGathering, kRestoring, kRunning, kHalting, kSaving, kEnding };

  std::optional<std::string> objection_to(const msg::Attach& request) const;
  void on_register(Peer from, const msg::Register& request);
  void on_worker_message(uint32_t rank, Message& message);
  void on_shard_message(uint32_t shard, Message& message);
  void on_worker_lost(uint32_t rank, const std::string& what);
  /// Moves on through the phases as far as it can.
  void advance();
  void start(const RestoredJob& restored);
  void open_up();
  Rounds& rounds() const {
    return open_rounds_ ? static_cast<Rounds&>(*open_rounds_) : *fixed_rounds_;
  }
  void dismiss_workers(const Error& why);
  std::string waiting_for_start() const;
  /// From the start on. A process group counts its collectives.
  uint64_t steps() const;
  std::string when() const;
  std::optional<StepTime> step_time(Time now) const;

  CoordinatorContext context_;
  /// Without its job.
  msg::Attach first_;
  Phase phase_ = Phase::kGathering;
  /// The shards that every worker has opened.
  std::set<uint32_t> ready_shards_;
  HostSurvey hosts_;
  RestoreCoordinator restorer_;
  // From the start on.
  std::unique_ptr<CheckpointScheduler> scheduler_;
  Origin origin_ = Origin::New;
  std::unique_ptr<FixedRounds> fixed_rounds_;
  /// Takes over once an open job has been created.
  std::unique_ptr<OpenJobRounds> open_rounds_;
  /// Why the run is to end once a checkpoint has begun, and when at the latest.
  std::optional<std::pair<Error, Time>> stopping_;
  /// The newest version that each halted shard has whole.
  std::map<uint32_t, uint64_t> halted_;
  bool has_advised_ = false;
};

}  // namespace shardstep
