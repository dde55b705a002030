#pragma once

#include <filesystem>
#include <functional>
#include <memory>
#include <string>
#include <utility>

#include "server/protocol/effects.h"

namespace rocksdb {
class Env;
}

namespace shardstep {

/// What all the jobs of a server share.
struct Host {
  std::filesystem::path data_dir;
  /// Null for the real file system. Only errands use it.
  rocksdb::Env* env = nullptr;
  /// Milliseconds since 1970, to date checkpoints.
  std::function<int64_t()> wall_clock;
  /// Gives each run the pool for the blocks that go to its workers.
  std::function<BytePool()> outbound_pool = [] { return BytePool(); };
  /// Whether this peer would read such blocks in place.
  std::function<bool(Peer)> shares_memory_with = [](Peer) { return false; };
  /// Each unanswered request of the `shardstep` command holds a copy.
  std::shared_ptr<const void> admin_ticket = std::make_shared<char>();
  Time now;
  Effects effects;
};

/// How the parts of a coordinator or a shard act on the world, in the name of one run of a job.
class Outbox {
 public:
  Outbox(Host& host, Epoch epoch, JobSpec spec)
      : host_(host), epoch_(epoch), spec_(std::make_shared<const JobSpec>(std::move(spec))) {}

  Host& host() const { return host_; }
  Time now() const { return host_.now; }
  Epoch epoch() const { return epoch_; }
  const JobSpec& spec() const { return *spec_; }
  /// For an errand to keep.
  const std::shared_ptr<const JobSpec>& shared_spec() const { return spec_; }

  template <typename Body>
  void send(Peer to, Body body, Bytes payload = {}) const {
    host_.effects.sends.push_back({to, Message(epoch_, std::move(body), std::move(payload))});
  }
  void errand(std::string lane, std::function<void()> work,
              std::function<void(const Errand::Outcome&)> then) const {
    host_.effects.errands.push_back({std::move(lane), std::move(work), std::move(then), alive_});
  }

  std::string labelled(const std::string& text) const { return job_label(*spec_) + ": " + text; }
  void note(const std::string& text) const {
    host_.effects.notes.push_back({false, labelled(text)});
  }
  void warn(const std::string& text) const {
    host_.effects.notes.push_back({true, labelled(text)});
  }
  void log(const Error& error) const { host_.effects.notes.push_back({true, error.what()}); }

 private:
  Host& host_;
  Epoch epoch_;
  std::shared_ptr<const JobSpec> spec_;
  std::shared_ptr<const void> alive_ = std::make_shared<char>();
};

/// Every run of a job shares one lane, so a run finds what the one before it wrote.
inline std::string checkpoint_lane(const std::string& job) { return "checkpoints " + job; }

}  // namespace shardstep
