#pragma once

#include <optional>
#include <span>
#include <string>
#include <variant>

#include "common/wire/message.h"
#include "server/protocol/assignment.h"

// From what the servers of a replicated job hold to the plan of its next run.

namespace shardstep {

/// How an election has found one server.
struct Ballot {
  /// Null unless it has answered that it is free.
  const msg::Polled* answer = nullptr;
  /// Otherwise why not. It completes "the server ...".
  std::string trouble;
};

/// No run can begin until more servers are there.
struct Stall {
  std::string why;
};

struct Proposal {
  Assignment plan;
  /// For the members to store, each with its own place.
  JobRecord record;
};

/// With Closed, the worker's job has already ended as it asks.
using Verdict = std::variant<Proposal, Stall, msg::Moved, msg::Closed, Error>;

/// Throws ProtocolError unless plan_run() can read it.
void check_answer(const JobSpec& spec, const msg::Polled& answer);

/// `request` is the Attach that the run is for, and `ballots` are by place.
Verdict plan_run(const msg::Attach& request, std::span<const Ballot> ballots);

/// The answer to a worker that has the server at `place` of `spec`'s list, if `record` says that
/// the job is no longer so. `generation` is the worker's.
std::optional<msg::Moved> redirection(const JobRecord& record, const JobSpec& spec, uint32_t place,
                                      uint64_t generation);

}  // namespace shardstep
