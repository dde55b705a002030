#include "server/store/fetch_queue.h"

namespace shardstep {

void FetchQueue::forget(uint32_t seat) {
  waiting_.erase(seat);
  sent_round_.erase(seat);
  takes_previews_.erase(seat);
}

void FetchQueue::begin_step(uint64_t round) {
  previewed_round_ = round + 1;
  previewed_chunks_.clear();
  audience_.clear();
  for (const uint32_t seat : takes_previews_) {
    // In shared memory the answer to a fetch is only a reference anyway.
    const auto peer = context_.workers.at(seat);
    if (sent_round_.at(seat) == round && peer && !context_.out.server().shares_memory_with(*peer))
      audience_.insert(seat);
  }
}

void FetchQueue::on_change(uint32_t index, const ChunkValues& values) {
  changed_at_[index] = previewed_round_;
  if (audience_.empty()) return;
  previewed_chunks_.insert(index);
  msg::Data data{
      .round = previewed_round_, .chunk = context_.layout.chunk_ids()[index], .is_preview = true};
  const Bytes weights = weights_to_send(context_.layout, values, true, data);
  for (const uint32_t seat : audience_) context_.tell(seat, data, weights);
}

void FetchQueue::serve(uint64_t round, const ShardContents& contents, const msg::Done& last) {
  for (const auto& [seat, request] : std::exchange(waiting_, {})) {
    if (request.round > round) {
      waiting_[seat] = request;
    } else if (request.array >= 0) {
      send_state(context_, rows_, contents, seat, request);
    } else {
      msg::Done done = last;
      done.round = request.round;
      done.gone = request.round < round;
      if (done.gone) {
        context_.tell(seat, std::move(done));
        continue;
      }
      send_weights(seat, round, contents);
      if (request.takes_previews && is_open(context_.spec)) takes_previews_.insert(seat);
      rows_.catch_up({seat}, done);
    }
  }
}

void FetchQueue::send_weights(uint32_t seat, uint64_t round, const ShardContents& contents) {
  const auto sent = sent_round_.find(seat);
  const bool has_previews = round == previewed_round_ && audience_.erase(seat) > 0;
  for (uint32_t index = 0; index < contents.values.size(); ++index) {
    const ChunkValues& values = contents.values[index];
    if (values.weights.empty() || (sent != sent_round_.end() && changed_at_[index] <= sent->second))
      continue;
    msg::Data data{.round = round,
                   .chunk = context_.layout.chunk_ids()[index],
                   .as_previewed = has_previews && previewed_chunks_.contains(index)};
    const bool has_base = sent != sent_round_.end() && values.base <= version_at(sent->second) &&
                          version_at(sent->second) < values.version;
    Bytes weights =
        data.as_previewed ? Bytes() : weights_to_send(context_.layout, values, has_base, data);
    context_.tell(seat, std::move(data), std::move(weights));
  }
  if (is_open(context_.spec)) sent_round_[seat] = round;
}

}  // namespace shardstep
