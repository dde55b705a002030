#pragma once

#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <set>
#include <string>
#include <utility>

#include "common/base/text.h"
#include "common/job/shard_map.h"
#include "server/protocol/effects.h"
#include "storage/checkpoint/job_record.h"

namespace rocksdb {
class Env;
}

namespace shardstep {

/// What all the jobs of a server share.
struct ServerContext {
  std::filesystem::path data_dir;
  /// Null for the real file system. Only I/O tasks use it.
  rocksdb::Env* env = nullptr;
  /// Milliseconds since 1970, to date checkpoints.
  std::function<int64_t()> wall_clock;
  /// Gives each run the pool for the blocks that go to its workers.
  std::function<BytePool()> outbound_pool = [] { return BytePool(); };
  /// Whether this peer would read such blocks in place.
  std::function<bool(Peer)> shares_memory_with = [](Peer) { return false; };
  /// What no job has reserved.
  std::function<uint64_t()> free_memory;
  /// Each unanswered request of the `shardstep` command holds a copy.
  std::shared_ptr<const void> admin_ticket = std::make_shared<char>();
  /// As they are on disk, or are about to be.
  JobRecords records;
  /// By job: the parts that have proved damaged since the server started.
  std::map<std::string, std::set<std::pair<CheckpointName, uint32_t>>> damaged_parts;
  Time now;
  Effects effects;
  Peer next_dialled_peer = kFirstDialledPeer;

  /// Throws UsageError if `address` is none.
  Peer dial(const std::string& address, bool gives_up) {
    effects.dials.push_back({next_dialled_peer, parse_address(address), gives_up});
    return next_dialled_peer++;
  }
  void hang_up(Peer peer) {
    if (peer >= kFirstDialledPeer) effects.hangups.push_back(peer);
  }
  JobFolder folder_of(const std::string& job) const { return {data_dir, job, env}; }
};

/// How the parts of a coordinator or a shard act on the world, in the name of one run of a job.
class RunContext {
 public:
  RunContext(ServerContext& server, Epoch epoch, JobSpec spec, ShardMap map = {})
      : server_(server),
        epoch_(epoch),
        spec_(std::make_shared<const JobSpec>(std::move(spec))),
        map_(std::move(map)) {}

  ServerContext& server() const { return server_; }
  Time now() const { return server_.now; }
  Epoch epoch() const { return epoch_; }
  const JobSpec& spec() const { return *spec_; }
  /// For an I/O task to keep.
  const std::shared_ptr<const JobSpec>& shared_spec() const { return spec_; }

  /// Expires with this run.
  const std::shared_ptr<const void>& lifetime() const { return alive_; }
  const ShardMap& map() const { return map_; }
  /// These three are for messages. The first is of a place in the server list.
  std::string address_at(uint32_t place) const { return printable(spec_->addresses[place]); }
  std::string address_of(uint32_t shard) const { return address_at(server_of(map_, shard)); }
  std::string coordinator_address() const { return address_at(map_.coordinator); }

  template <typename Body>
  void send(Peer to, Body body, Bytes payload = {}) const {
    server_.effects.sends.push_back({to, Message(epoch_, std::move(body), std::move(payload))});
  }
  void io_task(std::string lane, std::function<void()> work,
               std::function<void(const IoTask::Outcome&)> then) const {
    server_.effects.io_tasks.push_back({std::move(lane), std::move(work), std::move(then), alive_});
  }

  std::string labelled(const std::string& text) const { return job_label(*spec_) + ": " + text; }
  void note(const std::string& text) const {
    server_.effects.notes.push_back({false, labelled(text)});
  }
  void warn(const std::string& text) const {
    server_.effects.notes.push_back({true, labelled(text)});
  }
  void log(const Error& error) const { server_.effects.notes.push_back({true, error.what()}); }

 private:
  ServerContext& server_;
  Epoch epoch_;
  std::shared_ptr<const JobSpec> spec_;
  ShardMap map_;
  std::shared_ptr<const void> alive_ = std::make_shared<char>();
};

/// Every run of a job shares one lane, so a run finds what the one before it wrote.
inline std::string checkpoint_lane(const std::string& job) { return "checkpoints " + job; }

/// An election does not wait for the last run's checkpoint, which may take long and counts for
/// nothing.
inline std::string election_lane(const std::string& job) { return "elections " + job; }

}  // namespace shardstep
