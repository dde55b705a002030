#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "server/archivist.h"
#include "server/job_role.h"
#include "server/roster.h"
#include "server/shard_store.h"

namespace shardstep {

/// One server's share of a job, as a state machine: its workers, their credit, and its link to
/// the coordinator. It reports trouble to the coordinator, which alone tells the workers, so that
/// all of them hear the same first cause.
class Shard final : public JobRole, private ShardStore::Listener {
 public:
  Shard(Host& host, Epoch epoch, JobSpec job, std::shared_ptr<const Placement> placement,
        uint32_t index, Peer coordinator);

  /// Adds a worker. Throws if it does not belong here.
  void open(Peer worker, const msg::Open& request);
  void on_task_done(ChunkTask task);
  void want_checkpoint() const { out().send(coordinator_, msg::WantCheckpoint{}); }
  /// Asks the coordinator to end the run. What the shard holds stays, to be saved.
  void abort(const Error& error);
  /// Gives up the job at once.
  void abandon(const Error& error);

  /// Whether the coordinator has turned to it, as it does once every worker is there.
  bool started() const { return started_; }
  bool halted() const { return halted_; }
  uint32_t index() const { return share_.shard; }
  uint64_t reserved_bytes() const { return reserved_bytes_; }

  std::vector<Peer> peers() const override;
  void on_message(Peer from, Message& message) override;
  void on_peer_lost(Peer peer, const std::string& what) override;

 private:
  void on_coordinator_message(Message& message);
  /// Returns false if the message is about something else.
  bool on_checkpoint_message(Message& message);
  void on_worker_message(Peer from, uint32_t slot, Message& message);
  void save_when_ready();
  void halt();
  std::string address() const;
  void leave();

  void run(ChunkTask task) override;
  void send_to_slot(uint32_t slot, const msg::Data& data, const Bytes& payload) override;
  void report(msg::PartialNorm norm) override;
  void finish(const msg::Done& done) override;

  Share share_;
  Peer coordinator_;
  uint64_t reserved_bytes_;
  Roster workers_;
  bool started_ = false;
  bool halted_ = false;
  /// Per slot: bytes that have arrived and whose credit has not gone back yet.
  std::vector<uint64_t> credit_owed_;
  ShardStore store_;
  Archivist archivist_;
  /// For the version that the present round is making.
  std::optional<msg::Save> pending_save_;
};

}  // namespace shardstep
