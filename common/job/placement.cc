#include "common/job/placement.h"

#include <algorithm>
#include <functional>
#include <optional>
#include <queue>
#include <span>
#include <utility>

#include "common/base/arithmetic.h"
#include "common/job/fragments.h"

namespace shardstep {
namespace {

constexpr uint64_t kSegmentAlignment = 64;

/// Small models get smaller chunks, so that every shard has a share.
uint64_t chunk_limit(const JobSpec& spec, TensorKind kind) {
  constexpr uint64_t kChunksPerShard = 4;
  constexpr uint64_t kSmallestWorthSending = 64U << 10U;
  if (cut_count(spec) == 1) return spec.chunk_bytes;
  uint64_t total = 0;
  for (const TensorSpec& tensor : spec.tensors) {
    if (tensor.kind == kind) total += element_count(tensor) * dtype_size(wire_dtype(tensor));
  }
  const uint64_t share = total / (kChunksPerShard * cut_count(spec));
  return std::min<uint64_t>(spec.chunk_bytes, std::max(share, kSmallestWorthSending));
}

/// Each chunk in turn goes to the emptiest shard. That also spreads every large tensor over all
/// shards, so that every link is busy during the whole backward pass.
std::vector<uint32_t> balance(std::span<const Chunk> chunks, size_t count) {
  using Load = std::pair<uint64_t, uint32_t>;  // Bytes and shard.
  std::priority_queue<Load, std::vector<Load>, std::greater<>> emptiest;
  for (uint32_t shard = 0; shard < count; ++shard) emptiest.emplace(0, shard);
  std::vector<uint32_t> shards;
  for (const Chunk& chunk : chunks) {
    const auto [bytes, shard] = emptiest.top();
    emptiest.pop();
    emptiest.emplace(bytes + chunk.bytes, shard);
    shards.push_back(shard);
  }
  return shards;
}

}  // namespace

Placement::Placement(const JobSpec& spec)
    : of_shard_(spec.addresses.size()), of_tensor_(spec.tensors.size()) {
  std::vector<uint32_t> turns(cut_count(spec));
  for (const TensorKind kind : {TensorKind::Parameter, TensorKind::Frozen, TensorKind::Buffer}) {
    const auto first = static_cast<uint32_t>(chunks_.size());
    cut(spec, kind);
    const std::span<Chunk> chunks = std::span(chunks_).subspan(first);
    const std::vector<uint32_t> shards = balance(chunks, of_shard_.size());
    const std::vector<uint32_t> as_cut = balance(chunks, turns.size());
    for (uint32_t i = 0; i < chunks.size(); ++i) {
      chunks[i].shard = shards[i];
      chunks[i].index_in_shard = static_cast<uint32_t>(of_shard_[shards[i]].size());
      chunks[i].turn = turns[as_cut[i]]++;
      of_shard_[shards[i]].push_back(first + i);
    }
  }
}

uint64_t Placement::size_for(const JobSpec& spec) {
  constexpr uint64_t kForEach = 160;
  return kForEach * (chunked_bytes(spec) / spec.chunk_bytes + spec.tensors.size());
}

void Placement::cut(const JobSpec& spec, TensorKind kind) {
  const uint64_t limit = chunk_limit(spec, kind);
  std::string_view host;
  std::optional<uint32_t> host_seat;
  uint32_t next_seat = spec.world_size;
  const std::vector<uint32_t> fragments = fragments_of(spec);
  uint32_t fragment = 0;
  const auto new_chunk = [&] {
    chunks_.push_back(
        {.is_buffer = kind == TensorKind::Buffer, .fragment = fragment, .host_seat = host_seat});
    return static_cast<uint32_t>(chunks_.size() - 1);
  };
  std::optional<uint32_t> packing;

  for (uint32_t tensor = 0; tensor < spec.tensors.size(); ++tensor) {
    if (const std::string& next = spec.tensors[tensor].host; !next.empty() && next != host) {
      host = next;
      host_seat = next_seat++;
      packing.reset();
    }
    const uint64_t elements = element_count(spec.tensors[tensor]);
    if (spec.tensors[tensor].kind != kind || elements == 0) continue;
    if (std::exchange(fragment, fragments[tensor]) != fragments[tensor]) packing.reset();
    const uint64_t width = dtype_size(wire_dtype(spec.tensors[tensor]));
    const auto append = [&](uint32_t id, uint64_t first, uint64_t count) {
      Chunk& chunk = chunks_[id];
      const auto offset = static_cast<uint32_t>(round_up(chunk.bytes, kSegmentAlignment));
      chunk.segments.push_back({tensor, first, static_cast<uint32_t>(count), offset});
      chunk.bytes = static_cast<uint32_t>(offset + count * width);
      of_tensor_[tensor].push_back(id);
    };

    // Packing costs the worker a copy, so a tensor that is worth a message has its own.
    if (elements * width < limit / 4) {
      if (!packing ||
          round_up(chunks_[*packing].bytes, kSegmentAlignment) + elements * width > limit) {
        packing = new_chunk();
      }
      append(*packing, 0, elements);
      continue;
    }
    const uint64_t blocks = divide_up(elements, kBlockElements);
    const uint64_t pieces =
        divide_up(blocks, std::max<uint64_t>(limit / width / kBlockElements, 1));
    const uint64_t piece = divide_up(blocks, pieces) * kBlockElements;
    for (uint64_t first = 0; first < elements; first += piece) {
      append(new_chunk(), first, std::min(piece, elements - first));
    }
  }
}

}  // namespace shardstep
