#include "server/shard/handover.h"

#include <algorithm>

namespace shardstep {

void Handover::begin(const msg::Begin& request) {
  expect(request.position != nullptr && request.source <= wire::Source::MAX,
         "a run begins nowhere");
  lineage_ = request.lineage;
  on_save(context_.out.map().term);
  if (request.source != wire::Source::Memory) return store_.begin_at(*request.position);

  std::optional<ParkedCopy> copy = parked_.take(context_.spec.name, context_.layout.shard);
  const auto gone = [&] {
    return PeerLostError(context_.out.labelled("a server no longer has its copy in memory."));
  };
  if (!copy || first_difference(*copy->spec, "", context_.spec, "")) throw gone();
  const auto savepoint =
      std::ranges::find(copy->savepoints, *request.position, &Savepoint::position);
  if (savepoint == copy->savepoints.end()) throw gone();
  rows_.take_over(std::move(copy->rows), savepoint->rows_clock);
  store_.begin_at(std::move(*savepoint));
  descriptions_.insert(copy->descriptions.extract(request.position->version));
}

void Handover::describe(msg::Describe description) {
  // The two savepoints, and the version that is being made.
  constexpr size_t kMostNeeded = 3;
  expect(description.progress != nullptr, "a version is described without its progress");
  const uint64_t version = description.version;
  descriptions_[version] = std::move(description);
  if (descriptions_.size() > kMostNeeded) descriptions_.erase(descriptions_.begin());
}

const msg::Describe* Handover::description() const {
  const auto found = descriptions_.find(store_.version());
  return found == descriptions_.end() ? nullptr : &found->second;
}

void Handover::on_mark(const msg::Mark& request) {
  // Another copy on this server may have seen this run end already.
  if (request.name) parked_.drop(context_.spec.name, context_.out.map().term);
}

void Handover::park(uint64_t reserved_bytes) {
  constexpr std::chrono::minutes kLeastTimeParked(10);
  if (store_.savepoints().empty()) return;
  parked_.put(context_.layout.shard,
              {.spec = context_.layout.spec,
               .term = context_.out.map().term,
               .lineage = lineage_,
               .serial = serial_,
               .savepoints = store_.savepoints(),
               .rows = rows_.park(),
               .pool = context_.layout.pool,
               .descriptions = std::move(descriptions_),
               .reserved_bytes = reserved_bytes,
               .expires = context_.out.now() +
                          std::max<Duration>(kLeastTimeParked, 10 * timeout_of(context_.spec))});
}

}  // namespace shardstep
