#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "common/job/manifest.h"

namespace shardstep {

/// Tensors are cut only at multiples of this many elements, and norms are taken block by block.
/// That is why results do not depend on the chunk size or the number of shards.
constexpr size_t kBlockElements = 4096;

/// A run of one tensor's elements, in row-major order, inside a chunk.
struct Segment {
  uint32_t tensor;
  uint64_t first;
  uint32_t count;
  /// In bytes from the start of the chunk.
  uint32_t offset;
};

/// The unit that is placed, sent and stepped: a piece of a large tensor, or several small ones.
struct Chunk {
  std::vector<Segment> segments;
  uint32_t bytes = 0;
  uint32_t shard = 0;
  /// Its place in Placement::of_shard(shard).
  uint32_t index_in_shard = 0;
  /// That place as it was before the job moved. The ranks of a host carry chunks by it.
  uint32_t turn = 0;
  bool is_buffer = false;
  /// As in fragments_of().
  uint32_t fragment = 0;
  /// The seat of the remote module that has its tensors. Nothing if the workers have them.
  std::optional<uint32_t> host_seat;
};

/// Which bytes of a job live where. Workers and servers each work it out from the JobSpec.
///
/// Trained tensors, frozen tensors and buffers never share a chunk, and each kind is balanced
/// over the shards by itself, because only the first is busy at every step. Empty and local
/// tensors are in no chunk. A remote module's have chunks of their own, and so has each fragment.
class Placement {
 public:
  explicit Placement(const JobSpec& spec);
  /// About the memory that one takes, without making it.
  static uint64_t size_for(const JobSpec& spec);

  size_t shard_count() const { return of_shard_.size(); }
  const std::vector<Chunk>& chunks() const { return chunks_; }
  const std::vector<uint32_t>& of_shard(size_t shard) const { return of_shard_[shard]; }
  const std::vector<uint32_t>& of_tensor(size_t tensor) const { return of_tensor_[tensor]; }

 private:
  void cut(const JobSpec& spec, TensorKind kind);

  std::vector<Chunk> chunks_;
  std::vector<std::vector<uint32_t>> of_shard_;
  std::vector<std::vector<uint32_t>> of_tensor_;
};

}  // namespace shardstep
