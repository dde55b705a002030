#pragma once

#include <cstdint>
#include <functional>
#include <memory>

#include "common/bytes.h"
#include "common/hyperparameters.h"
#include "common/rows.h"
#include "shardstep/error.h"
#include "storage/job_folder.h"

// One shard's part of a checkpoint: a RocksDB table file. docs/checkpoint-format.md has the format.

namespace shardstep {

/// A file is whole, but a later release wrote it. Falling back to an older one would lose work.
class NewerFormatError : public DataError {
 public:
  using DataError::DataError;
};

/// Every part has one. They differ only in `shard`, in `index` for an asynchronous job, and in
/// that only shard 0 has `progress.states`.
struct PartHeader {
  CheckpointName name;
  uint32_t shard = 0;
  /// Both random. The first lasts as long as the job.
  uint64_t job_id = 0;
  uint64_t checkpoint_id = 0;
  /// How many runs the job has had, this one included.
  uint64_t epoch = 0;
  /// Milliseconds since 1970.
  int64_t time_ms = 0;
  /// Only name, tensors, optimizer, world_size, chunk_bytes and mode are stored.
  JobSpec spec;
  /// From a safetensors file: every tensor is a Buffer, and there is no optimizer or world size.
  bool imported = false;
  StateIndex index;
  Progress progress;
};

/// Stands for the weights where a state array's number is expected.
constexpr int kWeights = -1;

/// Consecutive elements of one array of a tensor, in its wire_dtype(). It starts at a multiple of
/// kBlockElements, and ends at one or at the tensor's end.
struct Run {
  uint32_t tensor = 0;
  int array = kWeights;
  uint64_t first = 0;
  Bytes data;
};

/// Writes a part as a stream. Unless finish() returns, it leaves nothing. Throws DataError, naming
/// the file and the system's reason.
class PartWriter {
 public:
  /// Makes `folder` if it is missing.
  PartWriter(const JobFolder& folder, PartHeader header);
  ~PartWriter();

  /// In rising order of tensor, array and first element, and before any rows.
  void add(const Run& run);
  /// In rising order of tensor and id, in batches of any size.
  void add(const RowSpan& rows);
  /// Returns the file's size, once it is durable under its own name.
  uint64_t finish();

 private:
  struct State;
  std::unique_ptr<State> state_;
};

/// Reads a part as a stream, and goes on working if the file is pruned meanwhile. Whatever it hands
/// out has passed its checksum and fits the header. Throws DataError, naming the file and any
/// tensor concerned.
class PartReader {
 public:
  PartReader(const JobFolder& folder, const CheckpointName& name, uint32_t shard);
  ~PartReader();

  const PartHeader& header() const;

  /// Everything in the part, in the order in which it was written. If it returns, nothing that was
  /// written is missing.
  void read_all(const std::function<void(const Run&)>& on_run,
                const std::function<void(const RowSpan&)>& on_rows) const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace shardstep
