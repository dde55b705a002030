// The half of Client that the training thread calls. client.cc has the half that faces the network.

#include "common/base/arithmetic.h"
#include "common/wire/quantize.h"
#include "worker/core/net/client.h"
#include "worker/core/net/lookups.h"

namespace shardstep {

void Client::push(OutgoingChunk chunk) {
  if (phase_ >= Phase::kLeaving) return;
  if (!chunk_carrier_ || !chunk.is_gradient) return queue(std::move(chunk));
  chunk_carrier_->push(chunk.chunk, chunk.revision, std::move(chunk.payload));
  follow_carriers();
}

void Client::queue(OutgoingChunk chunk) {
  if (journal_.is_kept()) journal_.add(chunk);
  if (is_joined()) line_up(std::move(chunk));
}

void Client::line_up(OutgoingChunk chunk) {
  const Chunk& layout = placement_->chunks()[chunk.chunk];
  queues_[layout.shard].add(std::move(chunk), layout.is_buffer);
  drain(layout.shard);
}

void Client::drain(size_t shard) {
  while (const auto next = queues_[shard].take(now_)) {
    const OutgoingChunk& chunk = next->chunk;
    const bool is_sum = chunk_carrier_ && chunk.is_gradient;
    const msg::Push push{.round = round_,
                         .attempt = attempt_,
                         .revision = chunk.revision,
                         .chunk = chunk.chunk,
                         .slot = is_sum ? spec_.world_size + mail_->host.index : slot_,
                         .wants_credit = next->wants_credit,
                         .codec = chunk.is_gradient ? spec_.codec : Codec::None};
    send(shard, push,
         encoder_.encode(spec_, placement_->chunks()[chunk.chunk], chunk,
                         mix_bits(steps_ + 1) + slot_));
  }
  if (queues_[shard].empty() && std::exchange(links_[shard].flushing, false)) {
    send(shard, msg::Flush{.round = round_});
  }
}

void Client::favour_first_layers() {
  favours_first_layers_ = true;
  for (PushQueue& each : queues_) each.favour_first_layers();
}

void Client::push_rows(const OutgoingRows& rows) {
  if (phase_ >= Phase::kLeaving) return;
  if (journal_.is_kept()) journal_.rows = rows;
  send_rows(rows);
}

void Client::send_rows(const OutgoingRows& rows) {
  if (!rows.empty() && rows.size() != control_link())
    return send_rows(regroup_rows(rows, control_link()));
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
  const bool is_summed = piece_carrier_ && PieceCarrier::takes(piece.header);
  if (is_summed) piece_carrier_->add(piece.header, std::exchange(piece.payload, {}));
  const size_t shard = reductions_.add(std::move(piece), is_summed, now);
  if (phase_ == Phase::kIdle) timer_.was_computing();
  timer_.set(true, steps_, now);
  follow_carriers();
  send_pieces(shard);
  pass_on_question();
}

void Client::abstain(const msg::Abstain& news) {
  abstention_ = news;
  has_abstained_ = false;
  send_abstention();
  if (piece_carrier_) piece_carrier_->abstain(news);
}

// A shard takes no piece from a worker that has abstained, so those that go again go first.
void Client::send_abstention() {
  if (!abstention_ || has_abstained_ || reductions_.has_repeats() || phase_ >= Phase::kLeaving)
    return;
  has_abstained_ = true;
  for (size_t shard = 0; shard < control_link(); ++shard) send(shard, *abstention_);
}

void Client::send_pieces(size_t shard) {
  if (!is_joined()) return;
  while (auto piece = reductions_.take(shard, now_)) {
    Bytes& payload = piece->payload;
    if (const Codec codec = piece->header.codec;
        codec != Codec::None && !payload.empty() && !piece->is_repeat) {
      payload =
          quantize(codec, one_segment(payload.size()),
                   {.values = payload, .owed = piece->residual, .lost = piece->residual}, pool_);
    }
    if (is_replicated(spec_)) reductions_.keep(*piece);
    send(shard, std::move(piece->header), std::move(payload));
  }
  send_abstention();
}

void Client::upload(const msg::SnapshotChunk& header, const Bytes& weights) {
  upload([=](Client& client) {
    client.send(client.placement_->chunks()[header.chunk].shard, header, weights);
  });
}

void Client::upload(uint64_t stripe, const msg::StateRun& header, const Bytes& values) {
  upload([=](Client& client) { client.send(stripe % client.control_link(), header, values); });
}

void Client::upload(const RoundJournal::Entry& share) {
  if (phase_ >= Phase::kLeaving) return;
  if (is_replicated(spec_)) journal_.shares.push_back(share);
  share(*this);
}

void Client::report(msg::Report report) {
  if (report.round == round_ && phase_ < Phase::kLeaving) send(control_link(), std::move(report));
}

void Client::commit(msg::Commit commit, std::vector<OutgoingChunk> buffers, Time now) {
  if (phase_ >= Phase::kLeaving) return;
  commit.round = round_;
  commit.attempt = attempt_;
  commit.takes_guesses = true;
  commit.pieces = reductions_.pieces();
  if (commit.report) commit.report->round = round_;
  buffers_ = std::move(buffers);
  if (rounds_gradients(spec_) && commit.non_finite < 0) committed_ = commit.revisions;
  if (chunk_carrier_) chunk_carrier_->commit(commit);
  if (journal_.is_kept()) {
    if (commit.operation == Operation::Average) journal_.copy_gradients();
    journal_.call = [commit](Client& client) { client.send_commit(commit); };
  }
  now_ = now;
  send_commit(std::move(commit));
  follow_carriers();
}

void Client::send_commit(msg::Commit commit) {
  send(control_link(), std::move(commit));
  begin_waiting(Phase::kInRound, now_);
}

void Client::deliver(msg::Commit commit, Time now) {
  if (phase_ >= Phase::kLeaving) return;
  commit.round = round_;
  commit.attempt = attempt_;
  commit.slot = slot_;
  commit.takes_guesses = true;
  commit.early = revision_ > 0;
  if (spec_.mode == Mode::Local) committed_ = commit.revisions;
  if (commit.early) {
    send(control_link(), std::move(commit));
    after_flush_.emplace(epoch_, msg::Delivered{.round = round_, .attempt = attempt_});
  } else {
    after_flush_.emplace(epoch_, std::move(commit));
  }
  flush(now);
}

void Client::flush(Time now) {
  if (phase_ >= Phase::kLeaving) return;
  if (!awaits_adoption_) remember([](Client& client) { client.flush(client.now_); });
  begin_waiting(Phase::kFetching, now);
  for (size_t shard = 0; shard < control_link() && is_joined(); ++shard) {
    links_[shard].flushing = true;
    drain(shard);
  }
}

void Client::finish_snapshot(msg::Snapshot share, Time now) {
  if (phase_ >= Phase::kLeaving) return;
  share.report->round = round_;
  share.serial = ++snapshots_;
  awaits_adoption_ = true;
  remember([share](Client& client) {
    client.after_flush_.emplace(client.epoch_, share);
    client.flush(client.now_);
  });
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
  remember([array](Client& client) { client.fetch(array, client.now_); });
  for (size_t shard = 0; shard < control_link(); ++shard) {
    send(
        shard,
        msg::Fetch{.array = array, .round = round_, .takes_previews = spec_.mode == Mode::Elastic});
  }
  begin_waiting(Phase::kFetching, now);
}

void Client::look_up(Lookups lookups, Time now) {
  if (phase_ >= Phase::kLeaving || lookups.empty()) return;
  if (!lookups.front().first.deferred) {
    if (journal_.is_kept())
      journal_.call = [lookups](Client& client) { client.look_up(lookups, client.now_); };
    begin_waiting(Phase::kFetching, now);
  } else if (journal_.is_kept()) {
    journal_.deferred_lookups = lookups;
  }
  send_lookups(std::move(lookups));
}

void Client::send_lookups(Lookups lookups) {
  if (!lookups.empty() && lookups.size() != control_link()) {
    try {
      lookups = make_lookups(spec_, wanted_by(lookups), lookups.front().first.deferred);
    } catch (const UsageError& error) {
      return abort(error, now_);
    }
  }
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
  remember([request](Client& client) { client.ask(request, client.now_); });
  ask(std::move(request), now);
}

}  // namespace shardstep
