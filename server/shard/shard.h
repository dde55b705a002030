#pragma once

#include <map>
#include <memory>
#include <optional>
#include <vector>

#include "server/protocol/job_state_machine.h"
#include "server/protocol/status.h"
#include "server/shard/handover.h"
#include "server/shard/part_mirror.h"
#include "server/shard/reducer.h"
#include "server/shard/shard_budget.h"
#include "server/shard/shard_checkpointer.h"
#include "server/store/async_store.h"
#include "server/store/snapshot_staging.h"
#include "server/store/sync_store.h"

namespace shardstep {

/// One server's share of a job, as a state machine: its workers, their credit, and its link to
/// the coordinator. It reports trouble to the coordinator, which alone tells the workers, so that
/// all of them hear the same first cause. In a replicated job it is the shard's primary.
class Shard final : public JobStateMachine {
 public:
  /// `parked` must outlive it.
  Shard(ServerContext& server, Epoch epoch, JobSpec job, ShardMap map,
        std::shared_ptr<const Placement> placement, uint32_t index, Peer coordinator,
        const ShardBudget& budget, ParkedCopies& parked);

  /// Adds a worker. Throws if it does not belong here.
  void open(Peer worker, const msg::Open& request);
  void on_task_done(ChunkTask task);
  void want_checkpoint() const { tell_coordinator(msg::WantCheckpoint{}); }
  /// Asks the coordinator to end the run at a step that can be saved.
  void ask_to_stop(const Error& why) { abort(why, true); }
  /// Gives up the run at once. A replicated job's shard is parked for the next.
  void abandon(const Error& error);
  /// The same, where the coordinator is gone or knows.
  void leave();
  bool has_peer(Peer peer) const;

  /// Whether the coordinator has turned to it, as it does once the first workers are there.
  bool started() const { return started_; }
  bool halted() const { return halted_; }
  bool in_use() const { return !halted_ && context_.workers.seated() > 0; }
  uint32_t index() const { return context_.layout.shard; }
  const ShardLayout& layout() const { return context_.layout; }
  /// Null while a round is changing it.
  const ShardContents* newest() { return store().contents(store().version()); }
  uint64_t reserved_bytes() const { return budget_.total + snapshots_.reserved_bytes(); }
  ShardStatus status() const;

  std::vector<Peer> peers() const override;
  void on_message(Peer from, Message& message) override;
  void on_peer_lost(Peer peer, const std::string& what) override;
  void on_tick() override;
  msg::Heartbeat heartbeat() const override;

 private:
  void on_coordinator_message(Message& message);
  /// Returns false if the message is about something else.
  bool on_checkpoint_message(Message& message);
  void on_worker_message(uint32_t seat, Message& message);
  void on_backup_message(Peer from, const Message& message);
  void begin(const msg::Begin& request);
  void adopt(msg::AdoptSnapshot adoption);
  PartMirror::Then answer_saved();
  void guarded(const std::function<void()>& work);
  void save_when_ready();
  void on_rows_lost(const Error& why);
  void abort(const Error& error, bool can_go_on = false);
  /// Also tells the hosts of remote modules, whom the coordinator does not know.
  void stop_working();
  void halt();
  WeightStore& store() { return async_ ? static_cast<WeightStore&>(*async_) : sync_; }
  std::string address() const;

  template <typename Body>
  void tell_coordinator(Body body) const {
    out().send(context_.coordinator, std::move(body));
  }

  ShardContext context_;
  const ShardBudget budget_;
  uint64_t received_bytes_ = 0;
  /// By seat.
  std::map<uint32_t, uint64_t> identities_;
  bool started_ = false;
  bool halted_ = false;
  /// Cleared once what it holds is saved, or cannot be trusted.
  bool parks_ = true;
  RowStore rows_;
  SyncStore sync_;
  /// Takes over from `sync_` once an asynchronous job has been created.
  std::optional<AsyncStore> async_;
  Reducer reducer_{context_};
  SnapshotStaging snapshots_{context_};
  ShardCheckpointer checkpointer_;
  PartMirror mirror_{context_};
  Handover handover_;
  /// From a Begin, a Save or a Mark until its answer.
  bool is_saving_ = false;
  /// For the version that the present round is making.
  std::optional<msg::Save> pending_save_;
};

}  // namespace shardstep
