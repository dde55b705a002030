#include "server/coordinator/snapshot_collector.h"

#include <algorithm>

namespace shardstep {

void SnapshotCollector::request_checkpoint(uint32_t rank, uint64_t digest) {
  requests_[rank] = digest;
  serve_requests();
}

void SnapshotCollector::serve_requests() {
  for (const auto& [rank, digest] : std::exchange(requests_, {})) {
    if (digest == digest_) {
      scheduler_.request_for(rank);
    } else if (uploader_) {
      requests_[rank] = digest;
    } else {
      uploader_ = rank;
      context_.tell(context_.workers, rank, msg::Checkpointed{.needs_snapshot = true});
    }
  }
}

void SnapshotCollector::add(uint32_t rank, msg::Snapshot share) {
  expect(steps_on_workers(context_.spec) && share.shares > seats_.size() &&
             std::find(seats_.begin(), seats_.end(), rank) == seats_.end(),
         "a snapshot is out of turn");
  validate_state(share.state);
  seats_.push_back(rank);
  serials_[rank] = share.serial;
  if (seats_.size() < share.shares) return;
  context_.snapshots.resize(context_.spec.world_size);
  for (const auto& [seat, serial] : std::exchange(serials_, {})) context_.snapshots[seat] = serial;
  const msg::AdoptSnapshot adoption{.seats = std::exchange(seats_, {}),
                                    .state = std::move(share.state),
                                    .keep = scheduler_.advance_to_snapshot()};
  context_.tell_all(context_.shards, adoption);
  digest_ = share.digest;
  uploader_.reset();
  serve_requests();
}

}  // namespace shardstep
