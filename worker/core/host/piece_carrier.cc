#include "worker/core/host/piece_carrier.h"

#include <algorithm>

#include "common/wire/combine.h"

namespace shardstep {
namespace {

/// A Carried or a Reduced.
template <typename Body>
Body about(const PieceKey& key) {
  Body body;
  std::tie(body.group, body.sequence, body.piece) = key;
  return body;
}

}  // namespace

// Pieces take turns among the shards too, and every rank is to use every shard.
uint32_t PieceCarrier::carrier_of(const PieceKey& key) const {
  return mail_->host.carrier((std::get<1>(key) + std::get<2>(key)) / shards_);
}

bool PieceCarrier::is_absent(uint32_t rank, const PieceKey& key) const {
  return std::get<0>(key) < absent_below_[rank - mail_->host.first] ||
         absent_below_[rank - mail_->host.first] == UINT64_MAX;
}

void PieceCarrier::add(const msg::Reduce& header, Bytes payload) {
  const PieceKey key = key_of(header);
  const uint32_t carrier = carrier_of(key);
  if (is_absent(carrier, key)) return send_own(key, {header, std::move(payload)});
  if (carrier == mail_->rank) {
    gathering_[key][carrier] = {header, std::move(payload)};
    return sum_if_ready(key);
  }
  mail_->send(carrier, header, payload);
  handed_[key] = {{header, std::move(payload)}};
}

void PieceCarrier::abstain(const msg::Abstain& news) {
  mail_->send_to_others(news);
  on_absence(mail_->rank, news.below);
}

void PieceCarrier::send_own(const PieceKey& key, Part part) {
  effects_.shares.push_back({key, std::move(part.payload), part.header.wants_result});
}

void PieceCarrier::sum_if_ready(const PieceKey& key) {
  std::map<uint32_t, Part>& gathered = gathering_.at(key);
  for (uint32_t rank = mail_->host.first; rank < mail_->host.end(); ++rank) {
    if (!gathered.contains(rank) && !is_absent(rank, key)) return;
  }
  std::map<uint32_t, Part> parts = std::move(gathering_.extract(key).mapped());
  if (!parts.contains(mail_->rank)) return;  // The others have heard that this worker abstains.
  Part& own = parts.at(mail_->rank);
  auto news = about<msg::Carried>(key);
  news.summed = parts.size() == mail_->host.size;
  std::vector<Bytes> shares;
  for (const auto& [rank, part] : parts) {
    news.summed = news.summed && is_same_call(part.header, own.header);
    if (!part.payload.empty()) shares.push_back(part.payload);
  }
  for (const auto& [rank, part] : parts) {
    if (rank != mail_->rank) mail_->send(rank, news);
  }
  if (!news.summed) return send_own(key, std::move(own));
  Bytes sum = shares.empty() ? Bytes() : shares.front();
  if (shares.size() > 1) {
    sum = pool_.take_rounded(sum.size());
    own.header.scale = 1;  // The shard scales it.
    combine(own.header, shares, sum);
  }
  summed_.insert(key);
  effects_.shares.push_back({key, std::move(sum), true});
}

bool PieceCarrier::on_result(const PieceKey& key, const Bytes& result) {
  if (summed_.erase(key) > 0) mail_->send_to_others(about<msg::Reduced>(key), result);
  if (!handed_.contains(key)) return true;
  count_answer(key);
  return false;
}

void PieceCarrier::count_answer(const PieceKey& key) {
  Handed& handed = handed_.at(key);
  if (++handed.answers < 2) return;
  effects_.results.emplace_back(key, std::move(handed.part.payload));
  handed_.erase(key);
}

void PieceCarrier::on_message(uint32_t from, Message message) {
  const size_t bytes = message.payload().size();
  if (const auto* header = message.as<msg::Reduce>()) {
    const PieceKey key = key_of(*header);
    expect(
        takes(*header) && carrier_of(key) == mail_->rank && (bytes == 0 || bytes == header->bytes),
        "a share of a collective does not fit the job");
    gathering_[key][from] = {*header, message.payload()};
    sum_if_ready(key);
  } else if (const auto* news = message.as<msg::Carried>()) {
    on_carried(from, *news);
  } else if (const auto* result = message.as<msg::Reduced>()) {
    const auto handed = handed_.find(key_of(*result));
    expect(handed != handed_.end() && handed->second.is_summed &&
               (bytes == 0 || bytes == handed->second.part.header.bytes),
           "a result does not fit any collective");
    handed->second.part.payload = message.payload();
    handed->second.has_result = true;
    count_answer(key_of(*result));
  } else {
    const auto* joined = message.as<msg::Abstain>();
    expect(joined != nullptr, "a message is not for a worker of this host");
    on_absence(from, joined->below);
  }
}

void PieceCarrier::on_carried(uint32_t from, const msg::Carried& news) {
  const PieceKey key = key_of(news);
  const auto handed = handed_.find(key);
  expect(handed != handed_.end() && !handed->second.is_summed && carrier_of(key) == from,
         "a carrier's answer is out of turn");
  if (!news.summed) return send_own(key, std::move(handed_.extract(handed).mapped().part));
  handed->second.is_summed = true;
  effects_.shares.push_back({.key = key});
}

void PieceCarrier::on_absence(uint32_t rank, uint64_t below) {
  absent_below_[rank - mail_->host.first] = below;
  std::erase_if(handed_, [&](const auto& entry) {
    const auto& [key, handed] = entry;
    const bool is_orphan = !handed.is_summed && carrier_of(key) == rank && is_absent(rank, key);
    if (is_orphan) send_own(key, handed.part);
    return is_orphan;
  });
  std::vector<PieceKey> keys;
  keys.reserve(gathering_.size());
  for (const auto& [key, parts] : gathering_) keys.push_back(key);
  for (const PieceKey& key : keys) sum_if_ready(key);
}

bool PieceCarrier::on_rank_gone(uint32_t rank) {
  on_absence(rank, UINT64_MAX);
  return std::none_of(handed_.begin(), handed_.end(), [&](const auto& entry) {
    return carrier_of(entry.first) == rank && !entry.second.has_result;
  });
}

}  // namespace shardstep
