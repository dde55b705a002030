#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <vector>

#include "common/job/host_group.h"
#include "server/shard/fetch_queue.h"
#include "server/shard/push_staging.h"
#include "server/shard/row_staging.h"
#include "server/shard/slot_folder.h"
#include "server/shard/weight_store.h"

namespace shardstep {

/// The WeightStore of a job that moves in rounds, each of which the coordinator decides. Every job
/// is created through one.
///
/// A chunk is stepped as soon as the decision and all its pushes are here, and goes straight back
/// to the workers. The rows are stepped together, as one more chunk.
///
/// So that weights go down while gradients still come up, it steps on two guesses: that a clip will
/// not bind, and that a provisional decision will stand. If wrong, it steps again from `base_`.
class SyncStore final : public WeightStore {
 public:
  /// The first two must outlive it. `on_version` is called whenever version() has risen.
  SyncStore(const ShardContext& context, RowStore& rows, std::function<void()> on_version);

  /// Before the first round. Unless `created`, the contents are only imported weights.
  void install(ShardContents contents, bool created);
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
  void start_rows();
  void apply_rows();
  ChunkTask make_task(ChunkTask::Kind kind, uint32_t index);
  void publish(const ChunkTask& task);
  void finish_one();
  void finish_round();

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
  std::vector<HostGroup> hosts_;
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
};

}  // namespace shardstep
