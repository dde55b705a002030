#pragma once

#include <memory>

#include "common/memory/bytes.h"
#include "storage/checkpoint/job_folder.h"

// The two ends of copying a part from one data folder to another, as bytes. Every call throws
// DataError, naming the file.

namespace shardstep {

bool has_part(const JobFolder& folder, const CheckpointName& name, uint32_t shard);

/// Up to `size` bytes, and fewer only at the part's end.
Bytes read_part_bytes(const JobFolder& folder, const CheckpointName& name, uint32_t shard,
                      uint64_t offset, size_t size);

/// Unless finish() returns, it leaves nothing.
class IncomingPart {
 public:
  IncomingPart(JobFolder folder, const CheckpointName& name, uint32_t shard);
  ~IncomingPart();

  /// Whether bytes of that part from `offset` on are what it needs next.
  bool continues_with(const CheckpointName& name, uint32_t shard, uint64_t offset) const;
  void append(const Bytes& bytes);
  /// Returns once the part is durable, and has passed all its checksums.
  void finish();

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace shardstep
