#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <vector>

#include "common/job/host_group.h"
#include "server/store/fetch_queue.h"
#include "server/store/push_staging.h"
#include "server/store/row_staging.h"
#include "server/store/savepoint.h"
#include "server/store/slot_folder.h"
#include "server/store/weight_store.h"

namespace shardstep {

/// The WeightStore of a job that moves in rounds, each of which the coordinator decides. Every job
/// is created through one.
///
/// A chunk is stepped as soon as the decision and all its pushes are here, and goes straight back
/// to the workers. The rows are stepped together, as one more chunk.
///
/// So that weights go down while gradients still come up, it steps on two guesses: that a clip will
/// not bind, and that a provisional decision will stand. If wrong, it steps again from `base_`.
///
/// With replicas, a primary's sends its backups each sum, and tells no worker that a round has
/// ended before they have it. A backup's takes the same step from those sums.
class SyncStore final : public WeightStore {
 public:
  /// A round as a backup has it from its primary.
  struct ReplicatedRound {
    msg::Decision decision;
    msg::Done outcome;
    /// By Chunk::index_in_shard.
    std::map<uint32_t, Bytes> sums;
    /// By their place among the contributions.
    std::map<uint32_t, std::vector<RowBlock>> rows;
  };

  /// The first two must outlive it. `on_version` is called after each round and snapshot.
  SyncStore(const ShardContext& context, RowStore& rows, std::function<void()> on_version);

  /// Before the first round. Unless `created`, the contents are only imported weights.
  void install(ShardContents contents, bool created);
  /// Before the first round: gives what it holds a position, or takes up another run's savepoint.
  void begin_at(const Position& position);
  void begin_at(Savepoint savepoint);
  /// Where a backup or a later run could go on from: the newest is last, and the one before it is
  /// there until another round begins. Empty unless the job replicates its rounds, and has begun.
  const std::vector<Savepoint>& savepoints() const { return savepoints_; }
  /// For a backup, between rounds. Throws ProtocolError.
  void follow(ReplicatedRound round);
  bool is_in_round() const { return plan_ != nullptr; }

  /// Whether it has the job's first weights and optimizer state, and is between rounds.
  bool created() const { return created_ && !plan_; }
  /// Leaves it with nothing.
  ShardContents take_contents();
  bool is_restore_point(uint64_t version) const {
    return restore_point_ && restore_point_->first == version;
  }

  /// Between rounds: makes a version of a snapshot, and tells the `seats` that sent it.
  void adopt(ShardContents snapshot, bool keep, const std::vector<uint32_t>& seats);

  uint64_t staged_bytes() const { return staging_.bytes(); }
  /// As ShardStatus::waiting_for.
  std::string waiting_for() const;

  // These throw ProtocolError for input that the protocol does not allow.
  void on_decision(msg::Decision decision);
  void on_fold(msg::Fold fold);
  void on_norm(const msg::Norm& norm);

  void on_worker_message(uint32_t seat, uint64_t identity, Message& message) override;
  void on_worker_gone(uint32_t seat) override { fetches_.forget(seat); }
  void on_task_done(ChunkTask task) override;
  uint64_t version() const override { return version_; }
  const ShardContents* contents(uint64_t version) const override;

 private:
  /// False for a push whose round is over.
  bool counts(uint32_t seat, uint32_t slot, uint64_t round) const;
  bool clipping() const;
  void on_push(uint32_t seat, const msg::Push& push, const Bytes& payload);
  void begin_round(msg::Decision decision);
  void keep_version(const ShardContents& contents);
  void confirm(bool keep);
  /// Takes back what a provisional decision has begun, if there is one.
  void withdraw();
  void end_plan();
  void advance_state(const msg::Decision& decision);
  void start_chunk(uint32_t index);
  /// For a chunk of which the round has no values.
  void pass_over(uint32_t index);
  void start_rows();
  void apply_rows();
  ChunkTask make_task(ChunkTask::Kind kind, uint32_t index);
  void send_result(const ChunkTask& task);
  void finish_one();
  void finish_round();
  void answer_round();

  // In sync_store_replicas.cc.
  bool forwards() const { return !savepoints_.empty() && !context_.backups.empty(); }
  void forward_sum(uint32_t index, const Bytes& sum);
  void forward_rows() const;
  void forward_round(msg::Decision decision);
  void start_followed_chunk(uint32_t index);
  void add_savepoint(std::shared_ptr<const PublishedTasks> published);
  void repeat_round(uint32_t seat, const msg::Fetch& request);

  const ShardContext& context_;
  const JobSpec& spec_;
  RowStore& rows_;
  std::function<void()> on_version_;

  ShardContents contents_;
  bool created_ = false;
  uint64_t version_ = 0;
  std::optional<std::pair<uint64_t, ShardContents>> restore_point_;
  FetchQueue fetches_;

  PushStaging staging_;
  SlotFolder folder_{context_, staging_};
  /// The chunks that are to start once the folder is done with them.
  std::set<uint32_t> behind_folder_;
  /// By slot.
  std::map<uint32_t, RowStaging> staged_rows_;
  /// Summed gradients that wait for the global norm, by Chunk::index_in_shard.
  std::vector<Bytes> averages_;

  uint64_t round_ = 0;
  enum class Phase { kCollecting, kMeasuring, kAwaitingNorm, kApplying };
  Phase phase_ = Phase::kCollecting;
  std::shared_ptr<const RoundPlan> plan_;
  /// Until the plan's decision is confirmed.
  bool is_provisional_ = false;
  bool guesses_no_clip_ = false;
  /// The contents before the round, while either of those two is set.
  std::optional<ShardContents> base_;
  /// Per tensor. Nothing where no slot has a gradient.
  std::vector<std::optional<UpdateRule>> rules_;
  /// Null unless the round changes rows. Its inputs are filled in once all are here.
  std::shared_ptr<RowUpdate> row_update_;
  bool awaits_rows_ = false;
  /// Chunks that have yet to finish the current phase.
  size_t unfinished_ = 0;
  ExactSum squares_;
  msg::Done outcome_;
  msg::Done last_outcome_;
  bool last_step_was_clipped_ = false;

  uint64_t first_round_ = 0;
  std::vector<Savepoint> savepoints_;
  /// Of this round, if there are savepoints.
  PublishedTasks published_;
  /// The chunks whose sums the backups have had in this round.
  std::vector<uint32_t> forwarded_;
  /// Until the backups have the last round.
  bool awaits_backups_ = false;
  /// Set during a backup's round.
  std::optional<ReplicatedRound> followed_;
};

}  // namespace shardstep
