#include "worker/core/net/reduce_queue.h"

#include <algorithm>

namespace shardstep {
namespace {

constexpr uint64_t kSmallestWindow = uint64_t{256} << 10U;

}  // namespace

ReduceQueue::ReduceQueue(const JobSpec& spec)
    : window_(reduce_window(spec)),
      limit_(reduce_limit(spec)),
      lanes_(spec.addresses.size(), {LinkWindow(kSmallestWindow)}) {}

void ReduceQueue::add(OutgoingPiece piece, bool is_held, Time now) {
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
  std::deque<OutgoingPiece>& queue = lanes_[piece.shard].waiting[header.group];
  queue.push_back(std::move(piece));
}

size_t ReduceQueue::release(const PieceKey& key, Bytes payload, bool wants_result) {
  Held& held = held_.at(key);
  held = {held.shard, std::move(payload), wants_result};
  return held.shard;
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
    lane.sent[key_of(header)] = {cost_of(header), header.wants_result ? header.bytes : 0, now};
    OutgoingPiece piece = std::move(queue.front());
    queue.pop_front();
    if (queue.empty()) lane.waiting.erase(entry);
    return piece;
  }
  return std::nullopt;
}

void ReduceQueue::on_answer(size_t shard, const PieceKey& key, size_t bytes, Time now) {
  Lane& lane = lanes_[shard];
  const auto sent = lane.sent.extract(key);
  expect(sent && (bytes == 0 || bytes == sent.mapped().result_bytes),
         "a result does not fit any collective");
  lane.window.on_through(sent.mapped().cost, sent.mapped().time, now);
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
