#pragma once

#include <deque>
#include <map>
#include <memory>
#include <optional>
#include <vector>

#include "server/store/row_staging.h"
#include "server/store/weight_store.h"

namespace shardstep {

/// The WeightStore of an asynchronous job. Each chunk of a push is applied when it arrives, behind
/// only other pushes of that chunk, and goes straight back to its worker.
///
/// A worker that lost its connection sends its whole push again. The store remembers which chunks
/// of it have arrived, so each is applied once.
class AsyncStore final : public WeightStore {
 public:
  /// The first two must outlive it.
  AsyncStore(const ShardContext& context, RowStore& rows, ShardContents contents);

  void on_worker_message(uint32_t seat, uint64_t identity, Message& message) override;
  void on_worker_gone(uint32_t seat) override;
  void on_task_done(ChunkTask task) override;
  uint64_t version() const override { return UINT64_MAX; }
  const ShardContents* contents(uint64_t /*version*/) const override { return &contents_; }

 private:
  /// One worker, over all its connections. The vectors are by Chunk::index_in_shard.
  struct Pusher {
    uint32_t seat = 0;
    std::optional<Time> gone_since;
    /// The number of updates that each chunk had when it was last sent to the worker.
    std::vector<uint64_t> read;
    /// Whether that was over the present connection, so that the worker is sure to have it.
    std::vector<bool> has_read;
    /// As `read`, for the shard's rows as a whole.
    uint64_t rows_read = 0;

    /// The latest push.
    std::shared_ptr<const RoundPlan> plan;
    std::vector<bool> awaited;
    std::vector<bool> answered;
    std::optional<RowStaging> awaited_rows;
    size_t unfinished = 0;
    uint64_t staleness = 0;
    /// Whether the worker has told of this push over the present connection, and waits for Done.
    bool owed_done = false;
    /// The seat that last got one.
    std::optional<uint32_t> done_seat;
  };
  struct Arrival {
    std::shared_ptr<Pusher> from;
    std::shared_ptr<const RoundPlan> plan;
    Bytes payload;
  };
  /// The first arrival is being applied.
  struct ChunkQueue {
    std::deque<Arrival> arrivals;
    uint64_t updates = 0;
    /// Per segment, since the chunks of one tensor do not keep in step.
    StateIndex index;
  };

  /// Null if the worker has since come back on another connection.
  std::shared_ptr<Pusher> find_pusher(uint32_t seat, uint64_t identity);
  void on_commit(Pusher& pusher, const msg::Commit& commit);
  void on_rows(const std::shared_ptr<Pusher>& pusher, const msg::PushRows& push,
               const Bytes& payload);
  void start(uint32_t index);
  void finish_one(Pusher& pusher, const std::shared_ptr<const RoundPlan>& plan);
  void answer_if_finished(Pusher& pusher);
  void send_chunk(Pusher& pusher, uint32_t index, uint64_t round);
  void send_news(Pusher& pusher, const msg::Done& done, bool is_fetch);
  /// With a bound, a worker reads only when the coordinator gives it a turn.
  bool answers_with_weights() const { return context_.spec.max_staleness < 0; }

  const ShardContext& context_;
  RowStore& rows_;
  ShardContents contents_;
  std::vector<ChunkQueue> queues_;
  uint64_t row_updates_ = 0;
  /// By identity.
  std::map<uint64_t, std::shared_ptr<Pusher>> pushers_;
};

}  // namespace shardstep
