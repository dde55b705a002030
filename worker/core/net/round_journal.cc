#include "worker/core/net/round_journal.h"

#include <algorithm>

namespace shardstep {

void RoundJournal::begin_round(bool is_kept) {
  is_kept_ = is_kept;
  copies_gradients_ = false;
  chunks_.clear();
  rows.clear();
  deferred_lookups.clear();
  call = nullptr;
}

void RoundJournal::add(OutgoingChunk chunk) {
  if (!chunk.is_gradient || copies_gradients_) chunk.payload = pool_.take_copy(chunk.payload);
  const uint32_t id = chunk.chunk;
  chunks_[id] = std::move(chunk);
}

void RoundJournal::copy_gradients() {
  copies_gradients_ = true;
  for (auto& [id, chunk] : chunks_) chunk.payload = pool_.take_copy(chunk.payload);
}

std::vector<OutgoingChunk> RoundJournal::chunks() const {
  std::vector<OutgoingChunk> all;
  all.reserve(chunks_.size());
  for (const auto& [id, chunk] : chunks_) all.push_back(chunk);
  std::ranges::stable_sort(all, {}, &OutgoingChunk::revision);
  return all;
}

}  // namespace shardstep
