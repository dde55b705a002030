#include "worker/core/net/push_queue.h"

#include <algorithm>

namespace shardstep {

void PushQueue::add(OutgoingChunk chunk, bool urgent) {
  const Place next(!urgent, favours_first_layers_ ? chunk.chunk : ++added_);
  const Place place = places_.try_emplace(chunk.chunk, next).first->second;
  waiting_.insert_or_assign(place, std::move(chunk));
}

void PushQueue::clear() {
  waiting_.clear();
  places_.clear();
  sent_at_.clear();
  answered_.reset();
}

bool PushQueue::has_room() const {
  // Without a marker on its way no credit would come, and the weights may be waiting for a chunk
  // that is still here.
  if (markers_.empty()) return true;
  if (!answered_) return window_.in_flight() < window();
  return sent_ - *answered_ < std::max(window(), head_start_);
}

std::optional<PushQueue::Departure> PushQueue::take(Time now) {
  if (waiting_.empty() || !has_room()) return std::nullopt;
  Departure departure{std::move(waiting_.extract(waiting_.begin()).mapped())};
  const uint64_t bytes = departure.chunk.payload.size();
  places_.erase(departure.chunk.chunk);
  sent_at_[departure.chunk.chunk] = sent_ += bytes;
  unmarked_ += bytes;
  departure.wants_credit = unmarked_ >= window() / 8;
  if (departure.wants_credit) {
    markers_.push_back({now, unmarked_});
    window_.on_sent(std::exchange(unmarked_, 0), now);
  }
  return departure;
}

void PushQueue::credit(Time now) {
  if (markers_.empty()) return;
  window_.on_through(markers_.front().bytes, markers_.front().time, now);
  markers_.pop_front();
}

void PushQueue::on_answer(uint32_t chunk) {
  const auto left = sent_at_.find(chunk);
  if (left == sent_at_.end() || left->second <= answered_.value_or(0)) return;
  // It shrinks at half the pace of the weights, so a link that is slower up than down stays full.
  head_start_ = answered_ ? head_start_ - std::min(head_start_, (left->second - *answered_) / 2)
                          : sent_ - left->second;
  answered_ = left->second;
}

}  // namespace shardstep
