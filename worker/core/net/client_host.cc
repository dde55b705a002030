// The part of Client that faces the other workers of its host.

#include <fmt/format.h>

#include "worker/core/net/client.h"

namespace shardstep {

void Client::offer_host_sums(uint64_t id, bool insists) {
  if (is_open(spec_) || spec_.world_size == 1) return;
  request_.host = id;
  request_.insists_on_host_sums = insists;
}

std::optional<Epoch> Client::host_epoch() const {
  if (mail_) return host_epoch_;
  const bool may_sum = request_.host != 0 && phase_ == Phase::kStarting;
  return may_sum && epoch_ != Epoch::kNone ? std::optional(epoch_) : std::nullopt;
}

void Client::join_host(std::span<const uint32_t> host_sizes) {
  for (const HostGroup& group : host_groups(host_sizes, spec_.world_size)) {
    if (!group.has(slot_)) continue;
    host_epoch_ = epoch_;
    mail_ = std::make_shared<HostMail>(HostMail{group, slot_});
    if (reduces(spec_)) {
      piece_carrier_.emplace(mail_, own_shards_);
    } else {
      chunk_carrier_.emplace(mail_, placement_);
    }
  }
}

void Client::on_host_message(uint32_t rank, std::optional<Message> message, Time now) try {
  if (phase_ >= Phase::kLeaving) return;
  now_ = now;
  if (!message) {
    if (!piece_carrier_ || !piece_carrier_->on_rank_gone(rank)) departed_[rank] = now;
  } else if (piece_carrier_) {
    piece_carrier_->on_message(rank, std::move(*message));
  } else if (auto* data = message->as<msg::Data>()) {
    expect(phase_ == Phase::kInRound && data->round == round_ &&
               chunk_carrier_.value().carries(rank, data->chunk),
           "a chunk is out of turn");
    hand_over(std::move(*data), message->payload());
  } else {
    chunk_carrier_.value().on_message(rank, std::move(*message));
  }
  follow_carriers();
  timer_.set(phase_ != Phase::kIdle || !reductions_.empty(), steps_, now);
} catch (const Error& error) {
  abort({error.code(), fmt::format("rank {}, on this host: {}", rank, error.what())}, now);
}

void Client::follow_carriers() {
  if (piece_carrier_) {
    PieceCarrier::Effects ready = piece_carrier_->take_effects();
    for (PieceCarrier::Share& share : ready.shares)
      send_pieces(reductions_.release(share.key, std::move(share.payload), share.wants_result));
    for (auto& [key, result] : ready.results) {
      reductions_.finish(key);
      effects_.events.emplace_back(IncomingPiece{key, std::move(result)});
    }
  }
  if (!chunk_carrier_) return;
  if (!chunk_carrier_->unfinished_rank()) {
    end_wait();
    chunk_carrier_->begin_next_round();
  }
  for (ChunkCarrier::Sum& sum : chunk_carrier_->take_sums())
    queue({sum.chunk, sum.revision, std::move(sum.payload), true});
}

// The coordinator nearly always tells of a lost rank first, and better.
void Client::check_host(Time now) {
  for (const auto& [rank, when] : departed_) {
    const bool is_needed =
        !chunk_carrier_ || (phase_ == Phase::kInRound && !chunk_carrier_->has_finished(rank));
    if (!is_needed || now - std::max(when, waiting_since_) < timeout_of(spec_) ||
        (chunk_carrier_ && !coordinator_waits_for_.empty())) {
      continue;
    }
    return abort(PeerLostError(fmt::format(
                     "{}: rank {} has lost its connection to rank {}, on the same host. With "
                     "host_sums=\"off\" it would need none.",
                     job_label(spec_), slot_, rank)),
                 now);
  }
}

}  // namespace shardstep
