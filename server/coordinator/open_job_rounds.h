#pragma once

#include <map>
#include <optional>
#include <vector>

#include "server/coordinator/checkpoint_scheduler.h"
#include "server/coordinator/rounds.h"

namespace shardstep {

/// What open jobs have in common: workers come and go, and the job goes on.
/// When the last one is lost the job is saved, and waits a timeout for another before it goes idle.
class OpenJobRounds : public Rounds {
 public:
  /// `first` is the request of the worker in seat 0, which has started the run.
  OpenJobRounds(CoordinatorContext& context, CheckpointScheduler& scheduler,
                const msg::Attach& first, Origin origin);

  /// Seats a worker whose job has been checked, and starts it.
  void admit(Peer peer, const msg::Attach& request);

  void on_worker_message(uint32_t worker, Message& message) final;
  void on_worker_lost(uint32_t worker, const std::string& what) final;
  void advance() final;
  bool closed() const final { return closed_; }

 protected:
  virtual void on_arrival(uint32_t worker, msg::Started& started) = 0;
  /// It is still in `context().workers`.
  virtual void on_departure(uint32_t worker, bool is_lost) = 0;
  virtual void on_turn_message(uint32_t worker, Message& message) = 0;
  virtual void on_checkpoint(const msg::Report& /*report*/) {}
  /// Called only once the job has a checkpoint to roll back to.
  virtual void give_turns() = 0;

  CoordinatorContext& context() const { return context_; }
  CheckpointScheduler& scheduler() const { return scheduler_; }
  uint64_t identity(uint32_t worker) const { return members_.at(worker).identity; }
  std::string name(uint32_t worker) const;
  /// Tells the worker why it cannot take part, and goes on without it.
  void turn_away(uint32_t worker, const Error& why);
  Progress progress_from(const msg::Report& report) const;

 private:
  struct Member {
    uint64_t identity;
    std::string label;
  };

  /// Takes the worker out of a job that is to wait for others, if it was the last.
  void go_on_without(uint32_t worker, const Error& why, bool is_lost);
  void remove(uint32_t worker, bool is_lost);

  CoordinatorContext& context_;
  CheckpointScheduler& scheduler_;
  std::vector<Hyperparameters> first_groups_;
  Origin origin_;
  /// By seat.
  std::map<uint32_t, Member> members_;
  uint32_t next_seat_ = 1;
  /// Until then a worker that was lost may come back.
  Time open_until_;
  bool closed_ = false;
};

}  // namespace shardstep
