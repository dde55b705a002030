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
#include "server/protocol/arrivals.h"
#include "server/protocol/job_state_machine.h"

namespace shardstep {

/// A job's one authority for one run, as a state machine on its first server, or with replicas on
/// the one that has won the election. It admits workers,
/// has the job restored, leaves its steps to Rounds, and sees it saved however the run ends.
class Coordinator final : public JobStateMachine {
 public:
  /// `first` is the first worker's request, whose job has been validated.
  Coordinator(ServerContext& server, Epoch epoch, const msg::Attach& first, Assignment plan = {});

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
  /// Ends the run without saving. If a server is the cause, a replicated job's workers come back.
  void abandon(const Error& why);
  /// As abandon(), unless the job has been saved and is only ending.
  void on_server_lost(const Error& why);
  /// Ends a replicated job's run with nothing lost, so that the next can have another map.
  void regroup(const std::string& why);
  /// Whether every copy of the map is up to date.
  bool is_caught_up() const { return scheduler_ && !scheduler_->is_seeding(); }
  /// Whether the run has been saved and the shards have let go of it.
  bool has_ended() const { return phase_ == Phase::kEnding; }
  /// Has the run saved and ended so that its workers wait for the next. It may be called again and
  /// again, and returns why that cannot be done, if it cannot.
  std::optional<std::string> pause_for_move();
  size_t worker_count() const { return context_.workers.seated(); }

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
  /// Returns true if it has ended the run, so that the worker can attach to the next.
  bool gives_way_to(const msg::Attach& request);
  /// Returns true if the message is about a server that a worker has lost.
  bool on_lost_server(const Message& message);
  void advance_pause();
  void end_for_new_map(const std::string& why);
  void on_caught_up();
  /// Fails the run, or interrupts it if a server is the cause and the job can do without that.
  void end_with(const Error& why);
  void send_started(const RestoredJob& restored);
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
  void dismiss_workers(const Error& why, bool rejoin = false);
  std::optional<ReplicaStatus> replica_status() const;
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
  Arrivals arrivals_;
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
  bool was_caught_up_ = false;
  /// Whether a paused job's checkpoint has been asked for, and why that has failed.
  bool is_saving_for_move_ = false;
  std::string move_error_;
  /// The run is ending for a move.
  bool is_moving_ = false;
};

}  // namespace shardstep
