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

using wire::GradientFate;
using wire::Operation;
using wire::Origin;

/// The bodies of messages, as plain structs. wire.fbs describes them.
namespace msg {
using Hello = wire::HelloT;
using Welcome = wire::WelcomeT;
using Heartbeat = wire::HeartbeatT;
using Failure = wire::FailureT;
using Attach = wire::AttachT;
using Busy = wire::BusyT;
using Admitted = wire::AdmittedT;
using Started = wire::StartedT;
using Notice = wire::NoticeT;
using Commit = wire::CommitT;
using SendBuffers = wire::SendBuffersT;
using Abort = wire::AbortT;
using Closed = wire::ClosedT;
using Report = wire::ReportT;
using AskReport = wire::AskReportT;
using Checkpoint = wire::CheckpointT;
using Checkpointed = wire::CheckpointedT;
using Request = wire::RequestT;
using Accept = wire::AcceptT;
using Computing = wire::ComputingT;
using GiveBack = wire::GiveBackT;
using Lease = wire::LeaseT;
using NextTurn = wire::NextTurnT;
using Turn = wire::TurnT;
using Leave = wire::LeaveT;
using Open = wire::OpenT;
using Apply = wire::ApplyT;
using Push = wire::PushT;
using PushRows = wire::PushRowsT;
using Flush = wire::FlushT;
using Credit = wire::CreditT;
using Fetch = wire::FetchT;
using Lookup = wire::LookupT;
using Rows = wire::RowsT;
using Data = wire::DataT;
using Done = wire::DoneT;
using Register = wire::RegisterT;
using WorkerLost = wire::WorkerLostT;
using Decision = wire::DecisionT;
using PartialNorm = wire::PartialNormT;
using Norm = wire::NormT;
using Survey = wire::SurveyT;
using Surveyed = wire::SurveyedT;
using Load = wire::LoadT;
using Misplaced = wire::MisplacedT;
using Move = wire::MoveT;
using Seal = wire::SealT;
using Loaded = wire::LoadedT;
using WantCheckpoint = wire::WantCheckpointT;
using Save = wire::SaveT;
using Mark = wire::MarkT;
using Saved = wire::SavedT;
using Halt = wire::HaltT;
using Halted = wire::HaltedT;
using End = wire::EndT;
using Ended = wire::EndedT;
using ListJobs = wire::ListJobsT;
using Jobs = wire::JobsT;
using DeleteJob = wire::DeleteJobT;
using Deleted = wire::DeletedT;
using AskStatus = wire::AskStatusT;
using Status = wire::StatusT;
using Offer = wire::OfferT;
using Seek = wire::SeekT;
using Absent = wire::AbsentT;
using Paired = wire::PairedT;
using Unpaired = wire::UnpairedT;
using Relay = wire::RelayT;
using Activity = wire::ActivityT;
using Contribution = wire::ContributionT;
using StoredPart = wire::StoredPartT;
using JobInfo = wire::JobInfoT;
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

/// The error that a peer reported, made safe to print.
Error error_from_peer(int code, const std::string& text);

/// How often each end of a connection says that it is alive.
inline Duration heartbeat_interval(Duration timeout) {
  return std::min<Duration>(std::chrono::milliseconds(500), timeout / 4);
}
inline Duration heartbeat_interval(const JobSpec& spec) {
  return heartbeat_interval(timeout_of(spec));
}

}  // namespace shardstep
