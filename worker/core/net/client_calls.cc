// The half of Client that the training thread calls. client.cc has the half that faces the network.

#include "worker/core/net/client.h"

namespace shardstep {

void Client::push(OutgoingChunk chunk) {
  if (phase_ >= Phase::kLeaving) return;
  const Chunk& layout = placement_->chunks()[chunk.chunk];
  queues_[layout.shard].add(std::move(chunk), layout.is_buffer);
  drain(layout.shard);
}

void Client::drain(size_t shard) {
  while (const auto next = queues_[shard].take(now_)) {
    const OutgoingChunk& chunk = next->chunk;
    const msg::Push push{.round = round_,
                         .attempt = attempt_,
                         .revision = chunk.revision,
                         .chunk = chunk.chunk,
                         .slot = slot_,
                         .wants_credit = next->wants_credit};
    send(shard, push,
         spec_.bf16_gradients && chunk.is_gradient ? encoder_.narrow(chunk) : chunk.payload);
  }
  if (queues_[shard].empty() && std::exchange(links_[shard].flushing, false)) {
    send(shard, msg::Flush{.round = round_});
  }
}

void Client::push_rows(const OutgoingRows& rows) {
  if (phase_ >= Phase::kLeaving) return;
  for (size_t shard = 0; shard < rows.size(); ++shard) {
    msg::PushRows push{.round = round_, .attempt = attempt_, .slot = slot_};
    for (const RowBlock& block : rows[shard]) {
      push.tensor = block.tensor();
      send(shard, push, block.payload());
    }
    push.last = true;
    send(shard, push);
  }
}

void Client::reduce(OutgoingPiece piece, Time now) {
  if (phase_ >= Phase::kLeaving) return;
  const size_t shard = piece.shard;
  reductions_.add(std::move(piece), now);
  timer_.set(true, steps_, now);
  send_pieces(shard);
  pass_on_question();
}

void Client::send_pieces(size_t shard) {
  while (auto piece = reductions_.take(shard))
    send(shard, std::move(piece->header), std::move(piece->payload));
}

void Client::report(msg::Report report) {
  if (report.round == round_ && phase_ < Phase::kLeaving) send(control_link(), std::move(report));
}

void Client::commit(msg::Commit commit, std::vector<OutgoingChunk> buffers, Time now) {
  if (phase_ >= Phase::kLeaving) return;
  commit.round = round_;
  commit.attempt = attempt_;
  commit.pieces = reductions_.pieces();
  if (commit.report) commit.report->round = round_;
  buffers_ = std::move(buffers);
  if (spec_.bf16_gradients && commit.non_finite < 0) committed_ = commit.revisions;
  send(control_link(), std::move(commit));
  begin_waiting(Phase::kInRound, now);
}

void Client::deliver(msg::Commit commit, Time now) {
  if (phase_ >= Phase::kLeaving) return;
  commit.round = round_;
  commit.attempt = attempt_;
  commit.slot = slot_;
  undelivered_ = std::move(commit);
  flush(now);
}

void Client::flush(Time now) {
  if (phase_ >= Phase::kLeaving) return;
  begin_waiting(Phase::kFetching, now);
  for (size_t shard = 0; shard < control_link(); ++shard) {
    links_[shard].flushing = true;
    drain(shard);
  }
}

void Client::finish_snapshot(msg::Snapshot share, Time now) {
  if (phase_ >= Phase::kLeaving) return;
  share.report->round = round_;
  send(control_link(), std::move(share));
  begin_waiting(Phase::kFetching, now);
}

void Client::apply(const msg::Commit& commit, Time now) {
  if (phase_ >= Phase::kLeaving) return;
  round_ = commit.round;
  msg::Apply request;
  request.commit = std::make_unique<msg::Commit>(commit);
  request.commit->report.reset();
  for (size_t shard = 0; shard < control_link(); ++shard) send(shard, request);
  begin_waiting(Phase::kInRound, now);
}

void Client::fetch(int array, Time now) {
  if (phase_ >= Phase::kLeaving) return;
  for (size_t shard = 0; shard < control_link(); ++shard) {
    send(shard, msg::Fetch{.array = array, .round = round_});
  }
  begin_waiting(Phase::kFetching, now);
}

void Client::look_up(Lookups lookups, Time now) {
  if (phase_ >= Phase::kLeaving || lookups.empty()) return;
  if (!lookups.front().first.deferred) begin_waiting(Phase::kFetching, now);
  for (size_t shard = 0; shard < lookups.size(); ++shard) {
    auto& [request, ids] = lookups[shard];
    request.round = round_;
    send(shard, std::move(request), std::move(ids));
  }
}

void Client::checkpoint(msg::Report report, uint64_t digest, Time now) {
  report.round = round_;
  msg::Checkpoint request;
  request.report = std::make_unique<msg::Report>(std::move(report));
  request.digest = digest;
  ask(std::move(request), now);
}

}  // namespace shardstep
