#pragma once

#include <deque>
#include <functional>
#include <optional>

#include "server/protocol/job_state_machine.h"
#include "server/shard/handover.h"
#include "server/shard/part_receiver.h"
#include "server/shard/shard_budget.h"
#include "server/store/snapshot_staging.h"

namespace shardstep {

/// A further copy of a shard, as a state machine. It hears only from its primary: it stores that
/// one's checkpoints, and takes each round after it.
///
/// It answers for a round as soon as it has all of it, and steps while the workers compute. One
/// that begins without a version keeps the rounds that follow a checkpoint, until it has loaded
/// that.
class Backup final : public JobStateMachine {
 public:
  /// It tells `election` of any trouble. `parked` must outlive it.
  Backup(ServerContext& server, Epoch epoch, JobSpec job, ShardMap map,
         std::shared_ptr<const Placement> placement, uint32_t index, Peer election,
         const ShardBudget& budget, ParkedCopies& parked);

  uint32_t index() const { return context_.layout.shard; }
  const ShardLayout& layout() const { return context_.layout; }
  /// Null while a round is changing it.
  const ShardContents* newest() const { return store_.contents(store_.version()); }
  uint64_t reserved_bytes() const {
    return budget_.total + snapshots_.reserved_bytes() + backlog_bytes_;
  }
  bool has_peer(Peer peer) const { return primary_ == peer; }

  /// Throws unless it is the first.
  void follow(Peer primary, const msg::Follow& request);
  void on_task_done(ChunkTask task);
  /// The run is over. It takes the rounds that it has answered for, parks its copy and finishes.
  void suspend();
  /// It finishes at once, and keeps nothing.
  void discard();

  std::vector<Peer> peers() const override;
  void on_message(Peer from, Message& message) override;
  void on_peer_lost(Peer peer, const std::string& what) override;

 private:
  struct Round {
    uint64_t bytes = 0;
    std::function<void()> take;
  };

  /// These two return false if the message is about something else.
  bool on_round_message(Message& message);
  bool on_checkpoint_message(Message& message);
  void on_replicate(msg::Replicate news);
  void on_snapshot(msg::AdoptSnapshot adoption);
  void load(const CheckpointName& name);
  void enqueue(std::function<void()> take);
  void work();
  void answer(size_t count);
  void guarded(const std::function<void()>& step);
  void resign(const Error& why);

  ShardContext context_;
  const ShardBudget budget_;
  RowStore rows_;
  SyncStore store_;
  SnapshotStaging snapshots_{context_};
  Handover handover_;
  PartReceiver receiver_;
  std::optional<Peer> primary_;
  /// From Follow on. Its position is that of any Seed.
  std::optional<msg::Begin> begin_;
  enum class Stage { kUnseeded, kSeeding, kFollowing } stage_ = Stage::kUnseeded;
  bool is_suspended_ = false;
  bool is_working_ = false;

  /// What has come of the next round or snapshot.
  SyncStore::ReplicatedRound incoming_;
  std::vector<Message> snapshot_pieces_;
  uint64_t incoming_bytes_ = 0;
  std::deque<Round> backlog_;
  uint64_t backlog_bytes_ = 0;
  /// Answers that it holds back, so that the backlog grows no further.
  size_t unanswered_ = 0;
};

}  // namespace shardstep
