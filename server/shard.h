#pragma once

#include <memory>
#include <vector>

#include "server/job_role.h"
#include "server/roster.h"
#include "server/shard_store.h"

namespace shardstep {

/// One server's share of a job, as a state machine: its workers, their credit, and its link to
/// the coordinator. It reports trouble to the coordinator, which alone tells the workers, so that
/// all of them hear the same first cause.
class Shard final : public JobRole, private ShardStore::Listener {
 public:
  Shard(JobKey key, JobSpec job, std::shared_ptr<const Placement> placement, uint32_t index,
        Peer coordinator, Effects& effects);

  /// Adds a worker. Throws if it does not belong here.
  void open(Peer worker, const msg::Open& request);
  void on_task_done(ChunkTask task);
  /// Gives up the job.
  void fail(const Error& error);

  /// Whether every worker has opened it.
  bool started() const { return started_; }
  uint64_t reserved_bytes() const { return reserved_bytes_; }

  std::vector<Peer> peers() const override;
  void on_message(Peer from, Message& message) override;
  void on_peer_lost(Peer peer, const std::string& what) override;

 private:
  void on_coordinator_message(Message& message);
  void on_worker_message(Peer from, uint32_t slot, Message& message);
  std::string address() const;
  void leave();

  void run(ChunkTask task) override;
  void send_to_slot(uint32_t slot, const msg::Data& data, const Bytes& payload) override;
  void report(msg::PartialNorm norm) override;
  void finish(const msg::Done& done) override;

  uint32_t index_;
  Peer coordinator_;
  uint64_t reserved_bytes_;
  Roster workers_;
  bool started_ = false;
  /// Per slot: bytes that have arrived and whose credit has not gone back yet.
  std::vector<uint64_t> credit_owed_;
  ShardStore store_;
};

}  // namespace shardstep
