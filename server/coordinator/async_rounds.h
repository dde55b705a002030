#pragma once

#include <deque>
#include <map>
#include <optional>
#include <set>

#include "common/job/staleness.h"
#include "server/coordinator/open_job_rounds.h"

namespace shardstep {

/// Counts an asynchronous job's steps, and bounds their staleness.
///
/// A turn lasts from before a worker reads the weights until its push has been applied. Only the
/// pushes of turns that overlap it can make that push stale. So under a bound, a turn begins only
/// if none would then overlap more others than the bound. Without one, nobody ever waits.
class AsyncRounds final : public OpenJobRounds {
 public:
  using OpenJobRounds::OpenJobRounds;

  void on_shard_message(uint32_t shard, Message& message) override;
  std::string waiting_for() const override;
  Staleness staleness() const override { return staleness_; }

 private:
  /// One worker, over all its connections.
  struct Pusher {
    uint64_t last_push = 0;
    std::optional<Time> lost_at;
  };

  void on_arrival(uint32_t worker, msg::Started& started) override;
  void on_departure(uint32_t worker, bool is_lost) override;
  void on_turn_message(uint32_t worker, Message& message) override;
  void on_checkpoint(const msg::Report& report) override;
  void give_turns() override;

  void count(const msg::Commit& commit, uint32_t staleness);
  void forget_the_lost();
  bool has_room() const;

  // By identity.
  std::map<uint64_t, Pusher> pushers_;
  /// For each turn under a bound: how many others it has overlapped.
  std::map<uint64_t, int64_t> turns_;
  // By seat.
  std::deque<uint32_t> waiting_;
  std::set<uint32_t> joining_;
  Staleness staleness_;
};

}  // namespace shardstep
