#include "worker/core/net/reduce_queue.h"

#include <algorithm>

namespace shardstep {
namespace {

constexpr uint64_t kSmallestWindow = uint64_t{256} << 10U;

}  // namespace

ReduceQueue::ReduceQueue(const JobSpec& spec, size_t own_shards)
    : own_shards_(own_shards),
      window_(reduce_window(spec)),
      limit_(reduce_limit(spec)),
      lanes_(spec.addresses.size(), {LinkWindow(kSmallestWindow)}) {}

size_t ReduceQueue::shard_for(const PieceKey& key, size_t own) const {
  return lanes_.size() == own_shards_ ? own : (std::get<1>(key) + std::get<2>(key)) % lanes_.size();
}

size_t ReduceQueue::add(OutgoingPiece piece, bool is_held, Time now) {
  const msg::Reduce& header = piece.header;
  const auto [entry, is_new] = calls_.try_emplace({header.group, header.sequence});
  Call& call = entry->second;
  if (is_new) {
    call = {{.group = header.group,
             .sequence = header.sequence,
             .members = header.members,
             .what = header.what},
            now,
            piece.timeout};
    if (last_call_ != call.description) ++call_count_;
    last_call_ = call.description;
  }
  ++call.unanswered;
  ++pieces_;
  if (is_held) held_[key_of(header)] = {piece.shard};
  const size_t shard = shard_for(key_of(header), piece.shard);
  std::deque<OutgoingPiece>& queue = lanes_[shard].waiting[header.group];
  queue.push_back(std::move(piece));
  return shard;
}

size_t ReduceQueue::release(const PieceKey& key, Bytes payload, bool wants_result) {
  Held& held = held_.at(key);
  held = {held.shard, std::move(payload), wants_result};
  return shard_for(key, held.shard);
}

std::optional<OutgoingPiece> ReduceQueue::take(size_t shard, Time now) {
  Lane& lane = lanes_[shard];
  for (auto entry = lane.waiting.begin(); entry != lane.waiting.end(); ++entry) {
    auto& [group, queue] = *entry;
    const auto first_sent = lane.sent.lower_bound({group, 0, 0});
    const bool is_under_way =
        first_sent != lane.sent.end() && std::get<0>(first_sent->first) == group;
    msg::Reduce& header = queue.front().header;
    if (const auto held = held_.find(key_of(header)); held != held_.end()) {
      std::optional<Bytes>& payload = held->second.payload;
      if (!payload) continue;
      queue.front().payload = std::move(*payload);
      header.wants_result = held->second.wants_result;
      held_.erase(held);
    }
    const uint64_t in_flight = lane.window.in_flight();
    if (in_flight + cost_of(header) > (is_under_way ? window_ : limit_) ||
        (is_under_way && in_flight >= lane.window.size() &&
         lane.sent.size() >= LinkWindow::kFewestMessages)) {
      continue;
    }
    lane.window.on_sent(cost_of(header), now);
    lane.sent[key_of(header)] = {cost_of(header), header.wants_result ? header.bytes : 0, now,
                                 queue.front().is_repeat};
    OutgoingPiece piece = std::move(queue.front());
    queue.pop_front();
    if (piece.is_repeat) --repeats_;
    if (queue.empty()) lane.waiting.erase(entry);
    return piece;
  }
  return std::nullopt;
}

// Its payload may be a gradient's own memory, which the result is to overwrite.
void ReduceQueue::keep(OutgoingPiece piece) {
  if (std::exchange(piece.is_repeat, true)) return;
  if (const Bytes payload = piece.payload; !payload.empty()) {
    piece.payload = copies_.take_rounded(payload.size());
    std::copy_n(payload.data(), payload.size(), piece.payload.data());
  }
  const PieceKey key = key_of(piece.header);
  kept_[key] = {std::move(piece), turns_++};
}

std::vector<msg::PieceRef> ReduceQueue::unanswered() const {
  std::vector<msg::PieceRef> pieces;
  for (const auto& [key, kept] : kept_) {
    const auto& [group, sequence, piece] = key;
    if (!kept.is_answered) pieces.push_back({.group = group, .sequence = sequence, .piece = piece});
  }
  return pieces;
}

void ReduceQueue::restart(size_t shards, std::span<const msg::PieceRef> wanted) {
  std::map<uint64_t, OutgoingPiece> repeats;  // By turn.
  for (const msg::PieceRef& each : wanted) {
    const auto found = kept_.find(key_of(each));
    if (found == kept_.end()) continue;
    OutgoingPiece& piece = repeats[found->second.turn] = found->second.piece;
    if (found->second.is_answered) piece.header.wants_result = false;
  }
  repeats_ = repeats.size();
  std::vector<Lane> before =
      std::exchange(lanes_, std::vector(shards, Lane{LinkWindow(kSmallestWindow)}));
  const auto line_up = [&](OutgoingPiece piece) {
    auto& queue = lanes_[shard_for(key_of(piece.header), piece.shard)].waiting[piece.header.group];
    queue.push_back(std::move(piece));
  };
  for (auto& [turn, piece] : repeats) line_up(std::move(piece));
  for (Lane& lane : before) {
    for (auto& [group, queue] : lane.waiting) {
      for (OutgoingPiece& piece : queue) {
        if (!piece.is_repeat) line_up(std::move(piece));
      }
    }
  }
}

uint64_t ReduceQueue::end_round() {
  std::erase_if(kept_, [](const auto& entry) { return entry.second.is_answered; });
  return std::exchange(pieces_, 0);
}

bool ReduceQueue::on_answer(size_t shard, const PieceKey& key, size_t bytes, Time now) {
  Lane& lane = lanes_[shard];
  const auto sent = lane.sent.extract(key);
  expect(sent && (bytes == 0 || bytes == sent.mapped().result_bytes),
         "a result does not fit any collective");
  lane.window.on_through(sent.mapped().cost, sent.mapped().time, now);
  const auto kept = kept_.find(key);
  if (kept == kept_.end()) return !sent.mapped().is_repeat;
  const bool is_new = !std::exchange(kept->second.is_answered, true);
  // A rank begins a collective only when it has the results of all but the last of that group.
  const auto& [group, sequence, piece] = key;
  kept_.erase(kept_.lower_bound({group, 0, 0}),
              kept_.lower_bound({group, std::max<uint64_t>(sequence, 1) - 1, 0}));
  return is_new;
}

void ReduceQueue::finish(const PieceKey& key) {
  const auto call = calls_.find({std::get<0>(key), std::get<1>(key)});
  if (--call->second.unanswered == 0) calls_.erase(call);
}

msg::CollectiveActivity ReduceQueue::activity(Time now) const {
  constexpr size_t kMostTold = 16;
  msg::CollectiveActivity activity;
  activity.calls = call_count_;
  activity.pieces = pieces_;
  if (last_call_) activity.last = std::make_unique<msg::CollectiveCall>(*last_call_);
  std::vector<msg::CollectiveCall>& told = activity.unfinished;
  for (const auto& [key, call] : calls_) {
    if (!told.empty() && told.back().group == key.first) continue;
    const auto age = std::chrono::duration_cast<std::chrono::milliseconds>(now - call.began);
    told.push_back(call.description);
    told.back().age_ms = static_cast<uint32_t>(std::clamp<int64_t>(age.count(), 0, UINT32_MAX));
    told.back().overdue = now - call.began >= call.timeout;
  }
  std::stable_sort(told.begin(), told.end(),
                   [](const auto& a, const auto& b) { return a.age_ms > b.age_ms; });
  told.resize(std::min(told.size(), kMostTold));
  return activity;
}

}  // namespace shardstep
