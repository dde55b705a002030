#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "server/effects.h"
#include "server/staging.h"

namespace shardstep {

/// One shard's weights and optimizer state, and the round that is changing them. It knows slots
/// and chunks; Shard turns connections and messages into calls on it.
///
/// A chunk is stepped as soon as the decision and all its pushes are here, and goes straight back
/// to the workers. Only clipping makes chunks wait for one another.
class ShardStore {
 public:
  /// Where a round's results go.
  class Listener {
   public:
    virtual ~Listener() = default;
    virtual void run(ChunkTask task) = 0;
    virtual void send_to_slot(uint32_t slot, const msg::Data& data, const Bytes& payload) = 0;
    virtual void report(msg::PartialNorm norm) = 0;
    virtual void finish(const msg::Done& done) = 0;
  };

  /// `spec` and `listener` must outlive it.
  ShardStore(const JobSpec& spec, std::shared_ptr<const Placement> placement, uint32_t shard,
             Listener& listener);

  /// The memory to set aside: two versions of the weights, optimizer state, and every slot's
  /// pushes.
  static uint64_t bytes_needed(const JobSpec& spec, const Placement& placement, uint32_t shard);

  // These throw ProtocolError for input that the protocol does not allow.
  void on_push(uint32_t slot, const msg::Push& push, Bytes payload);
  void on_decision(msg::Decision decision);
  void on_norm(const msg::Norm& norm);
  /// Throws if the task failed.
  void on_task_done(ChunkTask task);
  /// Sends `slot` what it asked for, and returns the message that ends the answer.
  msg::Done fetch(uint32_t slot, const msg::Fetch& request);

 private:
  const std::vector<uint32_t>& chunk_ids() const { return placement_->of_shard(shard_); }
  bool clipping() const;
  void check(const msg::Decision& decision) const;
  std::vector<std::optional<UpdateRule>> advance_state(const msg::Decision& decision);
  void start_chunk(uint32_t index);
  ChunkTask make_task(ChunkTask::Kind kind, uint32_t index);
  void publish(const ChunkTask& task);
  void advance();

  const JobSpec& spec_;
  std::shared_ptr<const Placement> placement_;
  uint32_t shard_;
  Listener& listener_;
  BytePool pool_;

  // Indexed by Chunk::index_in_shard.
  std::vector<ChunkValues> values_;
  /// Summed gradients that wait for the global norm.
  std::vector<Bytes> averages_;
  Staging staging_;
  /// Covers the tensors of all shards, which all see the same decisions.
  StateIndex index_;

  uint64_t round_ = 0;
  enum class Phase { kCollecting, kMeasuring, kAwaitingNorm, kApplying };
  Phase phase_ = Phase::kCollecting;
  std::shared_ptr<const RoundPlan> plan_;
  /// Chunks that have yet to finish the current phase.
  size_t unfinished_ = 0;
  ExactSum squares_;
  msg::Done outcome_;
};

}  // namespace shardstep
