#pragma once

#include <algorithm>
#include <cstdint>
#include <utility>

#include "common/base/expect.h"
#include "common/job/manifest.h"
#include "common/memory/bytes.h"
#include "common/wire/wire_generated.h"
#include "shardstep/error.h"

namespace shardstep {

constexpr uint32_t kWireVersion = 1;

// A revision adds something that an older peer would refuse. 1 has early commits and sums on hosts.
/// Metrics, epochs, tasks, the moving average, StopJob and ReadFile.
constexpr uint32_t kRevisionOfTasks = 2;
/// And local steps.
constexpr uint32_t kRevisionOfCodecs = 3;
/// And moves.
constexpr uint32_t kRevisionOfReplicas = 4;
constexpr uint32_t kWireRevision = kRevisionOfReplicas;

using wire::Combiner;
using wire::GradientFate;
using wire::Operation;
using wire::Origin;

enum MessageTrait : unsigned {
  /// A server hands it to the job's coordinator, and not to its shard.
  kForCoordinator = 1U,
  /// A peer sends it only once it has read all that it asked for before.
  kQuestion = 2U,
  /// Its payload may lie in shared memory. That is only for values: what is checked before it is
  /// used, as ids are, must not change after.
  kLendable = 4U,
  /// A server hands it to its election of the job's run.
  kForElection = 8U,
};

/// Every member of wire.fbs's Body, with its traits.
// clang-format off
#define SHARDSTEP_MESSAGES(X) \
  X(Hello, kQuestion) X(Welcome, 0) X(Heartbeat, 0) X(Failure, 0) X(Attach, kQuestion) \
  X(Busy, 0) X(Admitted, 0) X(Started, 0) X(Notice, 0) X(Commit, kForCoordinator) \
  X(SendBuffers, 0) X(Abort, kForCoordinator) X(Closed, 0) X(Report, kForCoordinator) \
  X(AskReport, 0) X(Checkpoint, kForCoordinator | kQuestion) X(Checkpointed, 0) \
  X(Request, kForCoordinator | kQuestion) X(Accept, kForCoordinator | kQuestion) \
  X(Computing, kForCoordinator) X(GiveBack, kForCoordinator) X(Lease, 0) \
  X(NextTurn, kForCoordinator | kQuestion) X(Turn, 0) X(Leave, kForCoordinator) \
  X(Open, kQuestion) X(Apply, kQuestion) X(Push, kLendable) X(PushRows, 0) X(Flush, kQuestion) \
  X(Credit, 0) X(Fetch, kQuestion) X(Lookup, kQuestion) X(Rows, 0) X(Data, kLendable) X(Done, 0) \
  X(Register, kForCoordinator | kQuestion) X(WorkerLost, kForCoordinator) X(Decision, 0) \
  X(PartialNorm, kForCoordinator) X(Norm, 0) X(Survey, 0) X(Surveyed, kForCoordinator) \
  X(Load, 0) X(Misplaced, kForCoordinator) X(Move, 0) X(Seal, 0) X(Loaded, kForCoordinator) \
  X(WantCheckpoint, kForCoordinator) X(Save, 0) X(Mark, 0) X(Saved, kForCoordinator) X(Halt, 0) \
  X(Halted, kForCoordinator) X(End, 0) X(Ended, kForCoordinator) X(ListJobs, kQuestion) \
  X(Jobs, 0) X(DeleteJob, kQuestion) X(Deleted, 0) X(AskStatus, kQuestion) X(Status, 0) \
  X(Offer, 0) X(Seek, kQuestion) X(Absent, 0) X(Paired, 0) X(Unpaired, 0) X(Relay, kLendable) \
  X(Reduce, kLendable) X(Reduced, kLendable) X(Abstain, 0) X(SnapshotChunk, 0) X(StateRun, 0) \
  X(Snapshot, kForCoordinator | kQuestion) X(AdoptSnapshot, 0) \
  X(Delivered, kForCoordinator) X(Fold, 0) X(Committed, 0) X(Carried, 0) \
  X(StopJob, kQuestion) X(Stopping, 0) X(ListFiles, kQuestion) X(Files, 0) \
  X(ReadFile, kQuestion) X(FileData, 0) X(Hurry, 0) \
  X(Moved, 0) X(Describe, 0) X(Begin, 0) X(Poll, kQuestion) X(Polled, kForElection) \
  X(Claim, kQuestion) X(Claimed, kForElection) X(Resign, kForElection) X(Follow, kQuestion) \
  X(Summed, 0) X(Replicate, 0) X(Replicated, 0) X(Seed, 0) X(WritePart, kQuestion) X(Written, 0) \
  X(Hold, kQuestion) X(Amend, kQuestion) X(Probe, 0)
// clang-format on

/// The bodies of messages, as plain structs. wire.fbs describes them.
namespace msg {
#define SHARDSTEP_ALIAS(Name, traits) using Name = wire::Name##T;  // NOLINT: it is a name.
SHARDSTEP_MESSAGES(SHARDSTEP_ALIAS)
#undef SHARDSTEP_ALIAS
using Activity = wire::ActivityT;
using CollectiveActivity = wire::CollectiveActivityT;
using CollectiveCall = wire::CollectiveCallT;
using Continuation = wire::ContinuationT;
using Contribution = wire::ContributionT;
using ParkedPosition = wire::ParkedPositionT;
using ParkedShard = wire::ParkedShardT;
using PieceRef = wire::PieceRefT;
using StoredPart = wire::StoredPartT;
using JobInfo = wire::JobInfoT;
using TaskResult = wire::TaskResultT;
}  // namespace msg

/// Names one run of a job, from its start or restore to its end. It is random, so it needs no disk
/// to be unlike every earlier one. A message of another epoch changes nothing.
enum class Epoch : uint64_t { kNone = 0 };

class Message {
 public:
  template <typename Body>
  Message(Epoch epoch, Body body, Bytes payload = {}) : payload_(std::move(payload)) {
    envelope_.version = kWireVersion;
    envelope_.epoch = static_cast<uint64_t>(epoch);
    envelope_.body.Set(std::move(body));
  }

  /// Checks `header` before it reads it. Throws ProtocolError.
  static Message decode(const Bytes& header, Bytes payload);
  Bytes encode_header() const;

  Epoch epoch() const { return Epoch{envelope_.epoch}; }
  wire::Body type() const { return envelope_.body.type; }
  bool is(MessageTrait trait) const;
  const Bytes& payload() const { return payload_; }

  // For Channel.
  std::unique_ptr<wire::ChannelHeaderT>& channel_header() { return envelope_.channel_header; }
  Bytes exchange_payload(Bytes payload) { return std::exchange(payload_, std::move(payload)); }

  /// The body, or null if it is of another type.
  template <typename Body>
  Body* as() {
    const bool matches = type() == wire::BodyUnionTraits<Body>::enum_value;
    return matches ? static_cast<Body*>(envelope_.body.value) : nullptr;
  }
  template <typename Body>
  const Body* as() const {
    return const_cast<Message*>(this)->as<Body>();
  }

 private:
  Message() = default;

  wire::EnvelopeT envelope_;
  Bytes payload_;
};

inline msg::Failure to_failure(const Error& error) {
  return {.code = error.exit_code(), .text = error.what()};
}

/// For a field of a message that may be left out.
template <typename Table>
std::unique_ptr<Table> boxed(Table table) {
  return std::make_unique<Table>(std::move(table));
}

/// The error that a peer reported, made safe to print.
Error error_from_peer(int code, const std::string& text);

/// For `feature`, which needs a higher kWireRevision than a server has.
UsageError server_too_old(std::string_view feature);

/// How often each end of a connection says that it is alive.
inline Duration heartbeat_interval(Duration timeout) {
  return std::min<Duration>(std::chrono::milliseconds(500), timeout / 4);
}
inline Duration heartbeat_interval(const JobSpec& spec) {
  return heartbeat_interval(timeout_of(spec));
}

}  // namespace shardstep
