#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "server/contents.h"
#include "server/share.h"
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

  /// `listener` must outlive it.
  ShardStore(Share share, Listener& listener);

  /// The memory to set aside: two versions of the weights and the optimizer state, and every slot's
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

  /// Before the first round.
  void install(Contents contents) { contents_ = std::move(contents); }
  /// The newest version that is whole: see Save in wire.fbs.
  uint64_t version() const { return version_; }
  /// Null if the version is gone, or is not finished.
  const Contents* contents(uint64_t version) const;

 private:
  bool clipping() const;
  void check(const msg::Decision& decision) const;
  void advance_state(const msg::Decision& decision);
  void start_chunk(uint32_t index);
  ChunkTask make_task(ChunkTask::Kind kind, uint32_t index);
  void publish(const ChunkTask& task);
  void advance();

  const Share share_;
  const JobSpec& spec_;
  Listener& listener_;

  Contents contents_;
  uint64_t version_ = 0;
  std::optional<std::pair<uint64_t, Contents>> restore_point_;
  /// Summed gradients that wait for the global norm, by Chunk::index_in_shard.
  std::vector<Bytes> averages_;
  Staging staging_;

  uint64_t round_ = 0;
  enum class Phase { kCollecting, kMeasuring, kAwaitingNorm, kApplying };
  Phase phase_ = Phase::kCollecting;
  std::shared_ptr<const RoundPlan> plan_;
  /// Per tensor. Nothing where no slot has a gradient.
  std::vector<std::optional<UpdateRule>> rules_;
  /// Chunks that have yet to finish the current phase.
  size_t unfinished_ = 0;
  ExactSum squares_;
  msg::Done outcome_;
};

}  // namespace shardstep
