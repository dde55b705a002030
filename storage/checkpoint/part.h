#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "common/job/hyperparameters.h"
#include "common/job/rows.h"
#include "common/memory/bytes.h"
#include "storage/checkpoint/job_folder.h"
#include "storage/files/errors.h"

// One shard's part of a checkpoint: a RocksDB table file. docs/reference/checkpoint-format.md has
// the format.

namespace shardstep {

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
  /// Only name, tensors, optimizer, world_size, chunk_bytes, mode and ema_decay are stored. Any
  /// State tensors follow the manifest's.
  JobSpec spec;
  /// From a safetensors file: every tensor is a Buffer, and there is no optimizer or world size.
  bool imported = false;
  StateIndex index;
  Progress progress;
};

/// Stands for the weights where a state array's number is expected.
constexpr int kWeights = -1;
/// Likewise for the stored rows of a tensor with has_rows().
constexpr int kRows = -2;

/// Consecutive elements of one array of a tensor, in its wire_dtype(). It starts at a multiple of
/// kBlockElements, and ends at one or at the tensor's end.
struct Run {
  uint32_t tensor = 0;
  int array = kWeights;
  uint64_t first = 0;
  Bytes data;
};

/// Whether `bytes` from element `first` would do for a Run of this tensor.
bool run_fits(const TensorSpec& tensor, uint64_t first, uint64_t bytes);

/// Stored rows of one tensor, in rising order of id.
struct StoredRows {
  uint32_t tensor = 0;
  std::vector<int64_t> ids;
  std::vector<float> values;

  RowSpan span() const { return {tensor, ids, values}; }
};

/// What a part holds of one array of a tensor.
struct Section {
  uint32_t tensor = 0;
  /// kRows, kWeights or a state array's number.
  int32_t array = kWeights;
  /// Values in the file, and the elements or rows in them.
  uint64_t values = 0;
  uint64_t items = 0;
};

/// Gives the next piece at each call, and nothing after the last. It keeps its files open.
template <typename Piece>
using Stream = std::function<std::optional<Piece>()>;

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
/// out has passed its checksum and fits the header. Throws one of the errors of errors.h, naming
/// the file and any tensor concerned.
class PartReader {
 public:
  /// `progress.states` may be large. With kSkip the header has their names and empty values.
  enum class States { kRead, kSkip };

  PartReader(const JobFolder& folder, const CheckpointName& name, uint32_t shard,
             States states = States::kRead);
  ~PartReader();

  const PartHeader& header() const;

  /// Everything in the part, in the order in which it was written. If it returns, nothing that was
  /// written is missing.
  void read_all(const std::function<void(const Run&)>& on_run,
                const std::function<void(const RowSpan&)>& on_rows) const;

  /// In the order in which they were written.
  const std::vector<Section>& sections() const;
  /// Null if the part holds nothing of that array.
  const Section* section(uint32_t tensor, int array) const;
  /// One section, in rising order. Damage elsewhere in the part does not stop it.
  Stream<Run> runs(uint32_t tensor, int array) const;
  Stream<StoredRows> rows(uint32_t tensor) const;
  /// The value of `header().progress.states[index]`.
  std::string state_value(size_t index) const;

 private:
  struct State;
  std::shared_ptr<State> state_;
};

}  // namespace shardstep
