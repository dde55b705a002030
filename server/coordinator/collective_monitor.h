#pragma once

#include <functional>
#include <map>
#include <string>

#include "server/coordinator/coordinator_context.h"

namespace shardstep {

/// Knows from heartbeats which collectives each rank is in, and so who is late. The shards do the
/// collectives themselves, and nothing in them waits for this.
class CollectiveMonitor {
 public:
  /// Both must outlive it. `commits` are those of the present round, by rank.
  CollectiveMonitor(CoordinatorContext& context, const std::map<uint32_t, msg::Commit>& commits)
      : context_(context), commits_(commits) {}

  /// Fails the job if a collective has timed out, or if another rank has gone on to the end of
  /// `round` without it. Throws ProtocolError.
  void on_activity(uint32_t rank, const msg::CollectiveActivity& activity, uint64_t round);

  /// The most that any rank has made.
  uint64_t calls() const { return calls_; }
  /// Who holds up the collective that has lasted longest. Empty if none has lasted long.
  std::string waiting_for() const;
  /// As " Its last collective was barrier.", or empty.
  std::string last_call_of(uint32_t rank) const;

 private:
  /// The members that have not come to it.
  std::vector<uint32_t> late_for(const msg::CollectiveCall& call) const;
  /// The oldest that it has yet to finish, or null.
  const msg::CollectiveCall* present_call_of(uint32_t rank) const;
  std::string describe(uint32_t rank, const msg::CollectiveCall& call) const;
  void check_for_other_calls(uint32_t rank, const msg::CollectiveCall& call);
  void check_for_skipped_calls(uint32_t rank, const msg::CollectiveActivity& activity);

  CoordinatorContext& context_;
  const std::map<uint32_t, msg::Commit>& commits_;
  /// By rank.
  std::map<uint32_t, msg::CollectiveActivity> activities_;
  uint64_t calls_ = 0;
};

}  // namespace shardstep
