#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "server/protocol/restored_job.h"

namespace shardstep {

/// Who has come to a fixed job's run, and whether they continue the run before it.
class Arrivals {
 public:
  void add(const msg::Attach& request);
  /// Whether it is a worker that has come before, on another connection.
  bool knows(const msg::Attach& request) const;
  /// Whether all can follow the job to another run.
  bool can_follow() const { return can_follow_; }

  /// Rank 0's. Null if the workers' scripts are only beginning.
  const msg::Continuation* continuation() const;
  /// Whether every rank is where `restored` is, or has only to hear how its last round ended.
  bool can_continue(const RestoredJob& restored) const;
  /// As in Started.
  std::vector<msg::PieceRef> pieces() const;

 private:
  /// By rank.
  std::map<uint32_t, uint64_t> identities_;
  std::map<uint32_t, msg::Continuation> continuations_;
  bool can_follow_ = true;
};

/// 0 for a worker that continues nothing.
inline uint64_t lineage_of(const msg::Attach& request) {
  return request.continuation ? request.continuation->lineage : 0;
}

/// For workers that cannot continue.
PeerLostError cannot_continue(const JobSpec& spec, uint64_t steps);

}  // namespace shardstep
