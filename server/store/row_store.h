#pragma once

#include <functional>
#include <map>
#include <memory>
#include <vector>

#include "server/store/row_engine.h"
#include "server/store/shard_context.h"

namespace shardstep {

/// A shard's rows, as its state machine sees them. Every call queues an I/O task on a RowEngine, so
/// each sees the work of those before it. For a job without rows, each does its rest at once.
class RowStore {
 public:
  using Then = std::function<void()>;

  /// The rows between two runs. Tasks of the last one may still be in their lane.
  struct Parked {
    std::shared_ptr<RowEngine> engine;
    std::string lane;
    uint64_t clock = 0;
  };

  /// `context` must outlive it.
  /// Rows beyond `memory` go to disk.
  RowStore(const ShardContext& context, uint64_t memory);

  bool any() const { return engine_ != nullptr; }
  /// Null for a job without rows.
  std::shared_ptr<RowEngine> make_engine() const;
  /// Takes over the rows of a checkpoint.
  void install(std::shared_ptr<RowEngine> engine) { engine_ = std::move(engine); }
  Parked park() { return {std::exchange(engine_, nullptr), lane_, clock_}; }
  /// Takes over another run's rows, as they were at `clock`: that of now, or of keep_version().
  void take_over(Parked parked, uint64_t clock);
  uint64_t clock() const { return clock_; }
  /// Says how the rows' memory has served, and frees it on another thread.
  void close();

  void keep_version();
  void measure(const std::shared_ptr<RowUpdate>& update, Then then);
  /// Steps or sets. A step sums first, unless measure() has.
  void apply(const std::shared_ptr<RowUpdate>& update, float clip_factor, Then then);
  /// The snapshot is null for a job without rows.
  void snapshot(bool kept, std::function<void(std::shared_ptr<RowSnapshot>)> then);

  /// Throws ProtocolError.
  void look_up(uint32_t seat, const msg::Lookup& request, const Bytes& ids);
  /// Sends these workers the Sparse rows that they lack, their deferred lookups, and then `done`.
  void catch_up(const std::vector<uint32_t>& seats, const msg::Done& done);
  /// Sends one state array of the Sparse tensors that have it by `done.index`, and then `done`.
  void send_state(uint32_t seat, int array, const msg::Done& done);
  /// This worker has every Sparse row as it now is.
  void set_current(uint32_t seat) { readers_[seat].seen = clock_; }
  void forget(uint32_t seat) { readers_.erase(seat); }

 private:
  using Wanted = std::vector<std::pair<uint32_t, std::vector<int64_t>>>;
  using Read = std::function<void(RowEngine&, std::vector<RowBlock>&)>;
  struct Reader {
    std::optional<uint64_t> seen;
    Wanted deferred;
  };

  void queue(std::function<void(RowEngine&)> work, Then then);
  /// Sends what `read` gives to each of `seats`, and then `done` if it `ends` the answer.
  void answer(const std::vector<uint32_t>& seats, Read read, int array, const msg::Done& done,
              bool ends);
  void send_rows(uint32_t seat, const Wanted& wanted, const msg::Done& done);

  const ShardContext& context_;
  const uint64_t memory_;
  std::string lane_;
  std::shared_ptr<RowEngine> engine_;
  /// Counts the updates that have been queued.
  uint64_t clock_ = 0;
  std::map<uint32_t, Reader> readers_;
};

}  // namespace shardstep
