#include "worker/core/net/reduce_queue.h"

#include <algorithm>

namespace shardstep {

ReduceQueue::ReduceQueue(const JobSpec& spec)
    : window_(reduce_window(spec)), limit_(reduce_limit(spec)), lanes_(spec.addresses.size()) {}

void ReduceQueue::add(OutgoingPiece piece, Time now) {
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
  std::deque<OutgoingPiece>& queue = lanes_[piece.shard].waiting[header.group];
  queue.push_back(std::move(piece));
}

std::optional<OutgoingPiece> ReduceQueue::take(size_t shard) {
  Lane& lane = lanes_[shard];
  for (auto entry = lane.waiting.begin(); entry != lane.waiting.end(); ++entry) {
    auto& [group, queue] = *entry;
    const auto first_sent = lane.sent.lower_bound({group, 0, 0});
    const bool is_under_way =
        first_sent != lane.sent.end() && std::get<0>(first_sent->first) == group;
    const msg::Reduce& header = queue.front().header;
    if (lane.cost + cost_of(header) > (is_under_way ? window_ : limit_)) continue;
    lane.cost += cost_of(header);
    lane.sent[key_of(header)] = {cost_of(header), header.wants_result ? header.bytes : 0};
    OutgoingPiece piece = std::move(queue.front());
    queue.pop_front();
    if (queue.empty()) lane.waiting.erase(entry);
    return piece;
  }
  return std::nullopt;
}

void ReduceQueue::on_result(size_t shard, const PieceKey& key, size_t bytes) {
  Lane& lane = lanes_[shard];
  const auto sent = lane.sent.extract(key);
  expect(sent && (bytes == 0 || bytes == sent.mapped().result_bytes),
         "a result does not fit any collective");
  lane.cost -= sent.mapped().cost;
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
