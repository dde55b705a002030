#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "server/store/row_store.h"
#include "server/store/savepoint.h"

namespace shardstep {

/// A copy of a shard whose run has ended unsaved, for the next run to go on from.
struct ParkedCopy {
  std::shared_ptr<const JobSpec> spec;
  /// As in ParkedShard.
  uint64_t term = 0;
  uint64_t lineage = 0;
  uint64_t serial = 0;
  std::vector<Savepoint> savepoints;
  RowStore::Parked rows;
  /// Its free blocks spare the next run their page faults.
  BytePool pool;
  /// By version. Only shard 0 has any.
  std::map<uint64_t, msg::Describe> descriptions;
  uint64_t reserved_bytes = 0;
  Time expires;
};

/// What a server remembers of replicated jobs from one run to the next.
class ParkedCopies {
 public:
  /// `server` must outlive it.
  explicit ParkedCopies(ServerContext& server) : server_(server) {}

  void put(uint32_t shard, ParkedCopy copy);
  std::optional<ParkedCopy> take(const std::string& job, uint32_t shard);
  /// That of the parked copy, or else a new one.
  BytePool pool_for(const std::string& job, uint32_t shard) const;
  /// Those that runs below `term` have left.
  void drop(const std::string& job, uint64_t term = UINT64_MAX);
  void clear();
  /// Drops those that no run has come for, and returns when the next is due.
  Time expire();

  /// Those of `job` that a run of `spec` could go on from, or with a null one all.
  std::vector<msg::ParkedShard> describe(const std::string& job, const JobSpec* spec) const;
  /// By job and shard.
  const std::map<std::string, std::map<uint32_t, ParkedCopy>>& all() const { return jobs_; }

  /// A worker may not have heard that its job has closed, and come back to ask.
  void note_closed(const std::string& job, uint64_t lineage);
  uint64_t last_closed(const std::string& job) const;

 private:
  void release(ParkedCopy copy);

  ServerContext& server_;
  std::map<std::string, std::map<uint32_t, ParkedCopy>> jobs_;
  std::map<std::string, uint64_t> closed_;
};

}  // namespace shardstep
