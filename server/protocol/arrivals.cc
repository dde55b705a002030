#include "server/protocol/arrivals.h"

#include <algorithm>
#include <set>

#include <fmt/format.h>

#include "common/wire/reduce.h"

namespace shardstep {

void Arrivals::add(const msg::Attach& request) {
  can_follow_ = can_follow_ && request.revision >= kRevisionOfReplicas;
  if (is_open(*request.spec)) return;
  identities_[request.rank] = request.identity;
  if (request.continuation) continuations_[request.rank] = *request.continuation;
}

bool Arrivals::knows(const msg::Attach& request) const {
  const auto found = identities_.find(request.rank);
  return found != identities_.end() && found->second == request.identity;
}

const msg::Continuation* Arrivals::continuation() const {
  return continuations_.empty() ? nullptr : &continuations_.begin()->second;
}

bool Arrivals::can_continue(const RestoredJob& restored) const {
  return std::ranges::all_of(continuations_, [&](const auto& entry) {
    const msg::Continuation& rank = entry.second;
    if (restored.description)
      return rank.round == restored.round || rank.round + 1 == restored.round;
    return rank.is_saved && rank.round == restored.round && rank.steps == restored.progress.steps;
  });
}

std::vector<msg::PieceRef> Arrivals::pieces() const {
  std::set<PieceKey> seen;
  std::vector<msg::PieceRef> all;
  for (const auto& [rank, continuation] : continuations_) {
    for (const msg::PieceRef& piece : continuation.pieces) {
      if (seen.insert(key_of(piece)).second) all.push_back(piece);
    }
  }
  return all;
}

PeerLostError cannot_continue(const JobSpec& spec, uint64_t steps) {
  return PeerLostError(
      fmt::format("{}: the servers no longer have step {} of this run, so it cannot go on. Run it "
                  "again, and it resumes from the newest step that they have.",
                  job_label(spec), steps));
}

}  // namespace shardstep
