#include "server/shard/fetch_queue.h"

namespace shardstep {

void FetchQueue::forget(uint32_t seat) {
  waiting_.erase(seat);
  sent_round_.erase(seat);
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
      rows_.catch_up({seat}, done);
    }
  }
}

void FetchQueue::send_weights(uint32_t seat, uint64_t round, const ShardContents& contents) {
  const auto sent = sent_round_.find(seat);
  for (size_t index = 0; index < contents.values.size(); ++index) {
    const Bytes& weights = contents.values[index].weights;
    if (weights.empty() || (sent != sent_round_.end() && changed_at_[index] <= sent->second))
      continue;
    context_.tell(seat, msg::Data{.round = round, .chunk = context_.layout.chunk_ids()[index]},
                  weights_to_send(context_.layout, index, contents.values[index]));
  }
  if (is_open(context_.spec)) sent_round_[seat] = round;
}

}  // namespace shardstep
