#include "server/store/backup_links.h"

#include <algorithm>

namespace shardstep {

void BackupLinks::connect(uint32_t shard, const msg::Begin& begin, std::function<void()> then) {
  for (const ShardCopy& copy : out_.map().copies) {
    if (copy.shard != shard || copy.is_primary) continue;
    msg::Begin its = begin;
    if (begin.source == wire::Source::Memory && !copy.is_parked)
      its.source = wire::Source::Checkpoint;
    const Peer peer = out_.server().dial(out_.spec().addresses[copy.server], true);
    links_.push_back({peer, copy.server,
                      its.source != wire::Source::Checkpoint || !replicates_rounds(out_.spec())});
    msg::Follow request;
    request.shard = shard;
    request.begin = boxed(std::move(its));
    out_.send(peer, std::move(request));
  }
  await(std::move(then));
}

void BackupLinks::hang_up() {
  for (const Link& link : std::exchange(links_, {})) out_.server().hang_up(link.peer);
  waiting_.clear();
}

const BackupLinks::Link* BackupLinks::find(Peer peer) const {
  const auto found = std::ranges::find(links_, peer, &Link::peer);
  return found == links_.end() ? nullptr : &*found;
}

void BackupLinks::await(std::function<void()> then) {
  waiting_.push_back(std::move(then));
  release();
}

void BackupLinks::on_replicated(Peer from) {
  Link& link = *std::ranges::find(links_, from, &Link::peer);
  expect(link.answers < released_ + waiting_.size(), "a backup's answer is out of turn");
  ++link.answers;
  release();
}

const BackupLinks::Link* BackupLinks::late() const {
  const auto found = std::ranges::find(links_, released_, &Link::answers);
  return waiting_.empty() || found == links_.end() ? nullptr : &*found;
}

void BackupLinks::release() {
  while (!waiting_.empty() && late() == nullptr) {
    const std::function<void()> then = std::move(waiting_.front());
    waiting_.pop_front();
    ++released_;
    then();
  }
}

}  // namespace shardstep
