#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "common/base/clock.h"
#include "common/wire/wire_generated.h"

namespace shardstep {

using wire::Codec;
using wire::DType;
using wire::Mode;
using wire::OptimizerKind;
using wire::Resume;
using wire::TensorKind;
using TensorSpec = wire::TensorSpecT;
using JobSpec = wire::JobSpecT;

/// What one job may ask of a server. All are far above real use.
namespace limits {
constexpr size_t kTensors = size_t{1} << 18U;
constexpr size_t kDimensions = 16;
constexpr uint64_t kElements = uint64_t{1} << 40U;
constexpr size_t kChunks = size_t{1} << 22U;
constexpr size_t kNameBytes = 1024;
constexpr int64_t kRowElements = int64_t{1} << 16U;
/// The rows that one lookup may ask of one shard, and that many ids.
constexpr uint64_t kLookupBytes = uint64_t{1} << 30U;
constexpr uint64_t kLookupIds = uint64_t{1} << 24U;
constexpr uint32_t kWorkers = 1U << 14U;
constexpr size_t kServers = 1024;
constexpr uint32_t kMinChunkBytes = 16U << 10U;
constexpr uint32_t kMaxChunkBytes = 32U << 20U;
constexpr int64_t kFrameBytes = int64_t{256} << 20U;
constexpr uint32_t kMinTimeoutMs = 100;
/// Of all the register_state() objects of a job.
constexpr size_t kStateBytes = size_t{128} << 20U;
constexpr uint32_t kCheckpointsKept = 100'000;
/// From one worker to one shard.
constexpr uint32_t kConnections = 16;
/// Of one step, or one validation.
constexpr size_t kMetrics = 256;
constexpr uint32_t kValidationBatches = 1U << 16U;
constexpr uint32_t kLocalSteps = 1U << 24U;
constexpr uint32_t kFragments = 1024;
/// For one ReadFile.
constexpr uint32_t kReadBytes = 4U << 20U;
}  // namespace limits

size_t dtype_size(DType dtype);
/// torch's name: "float32", "bfloat16", "int64".
std::string_view dtype_name(DType dtype);
std::optional<DType> dtype_named(std::string_view name);

/// Completes "the tensor is ...".
std::string_view kind_phrase(TensorKind kind);
/// Completes "the job is ...".
std::string_view mode_name(Mode mode);

/// What Options::wire calls the job's.
std::string_view wire_name(const JobSpec& spec);

/// Completes "the optimizer is ...".
std::string_view optimizer_phrase(OptimizerKind optimizer);

/// Whether no size is negative, and their product, zeros aside, is within the limit.
bool is_possible_shape(std::span<const int64_t> shape);
uint64_t element_count(std::span<const int64_t> shape);
inline uint64_t element_count(const TensorSpec& tensor) { return element_count(tensor.shape); }

/// Parameters travel and are mastered as float32. Buffers and State tensors travel as they are.
inline DType wire_dtype(const TensorSpec& tensor) {
  const bool as_it_is = tensor.kind == TensorKind::Buffer || tensor.kind == TensorKind::State;
  return as_it_is ? tensor.dtype : DType::Float32;
}

inline bool steps_on_workers(const JobSpec& spec) {
  return spec.optimizer == OptimizerKind::OnWorkers;
}
inline bool is_process_group(const JobSpec& spec) { return spec.optimizer == OptimizerKind::None; }
/// Whether the workers may send Reduce.
inline bool reduces(const JobSpec& spec) {
  return steps_on_workers(spec) || is_process_group(spec);
}

/// Whether workers may come and go.
inline bool is_open(const JobSpec& spec) { return spec.mode != Mode::Sync; }

inline bool is_replicated(const JobSpec& spec) { return spec.replicas > 1; }
/// Whether backups take every step too. Those of an asynchronous job only keep its checkpoints.
inline bool replicates_rounds(const JobSpec& spec) {
  return is_replicated(spec) && spec.mode != Mode::Async;
}
/// For how many servers the tensors are cut into chunks.
inline size_t cut_count(const JobSpec& spec) {
  return spec.cut_for == 0 ? spec.addresses.size() : spec.cut_for;
}

/// Whether gradients travel in fewer bits than they have.
inline bool rounds_gradients(const JobSpec& spec) {
  return spec.bf16_gradients || spec.codec != Codec::None;
}

inline bool has_rows(const TensorSpec& tensor) {
  return tensor.kind == TensorKind::Sparse || tensor.kind == TensorKind::Table;
}

inline OptimizerKind optimizer_of(const JobSpec& spec, size_t tensor) {
  return has_rows(spec.tensors[tensor]) ? spec.tensors[tensor].row_optimizer : spec.optimizer;
}

/// Of all the tensors that are in chunks.
uint64_t chunked_bytes(const JobSpec& spec);

/// Whether TensorSpec.row_optimizer may be this one.
inline bool steps_rows(OptimizerKind optimizer) {
  return optimizer == OptimizerKind::SGD || optimizer == OptimizerKind::Adagrad ||
         optimizer == OptimizerKind::SparseAdam || optimizer == OptimizerKind::RowwiseAdagrad;
}

inline Duration timeout_of(const JobSpec& spec) {
  return std::chrono::milliseconds(spec.timeout_ms);
}

/// `job "name"`, for messages.
std::string job_label(const JobSpec& spec);

/// The remote modules that have tensors in the job. The one at `i` has the seat `world_size + i`.
std::vector<std::string> hosts_of(const JobSpec& spec);

inline bool is_host_seat(const JobSpec& spec, uint32_t seat) {
  return !is_open(spec) && seat >= spec.world_size;
}

/// Throws UsageError unless `name` will do for `what`, such as "job".
void validate_name(std::string_view what, const std::string& name);

/// Throws UsageError unless `spec` is well formed and within the limits. The functions here and
/// Placement are safe only on a spec that has passed.
void validate(const JobSpec& spec);

/// Throws UsageError unless these will do for the State tensors of a snapshot.
void validate_state(std::span<const TensorSpec> tensors);

/// What messages call a worker: by its name, which only those of open jobs have, or else its rank.
std::string worker_label(uint32_t rank, const std::string& name);

/// Nothing if two workers, given by label, describe the same job. Else a sentence on the first
/// difference.
std::optional<std::string> first_difference(const JobSpec& a, std::string_view worker_a,
                                            const JobSpec& b, std::string_view worker_b);

}  // namespace shardstep
