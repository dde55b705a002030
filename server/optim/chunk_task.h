#pragma once

#include <array>
#include <memory>
#include <optional>
#include <vector>

#include "common/job/placement.h"
#include "common/wire/message.h"
#include "server/optim/exact_sum.h"
#include "server/optim/update_rule.h"

namespace shardstep {

/// What a shard holds for one chunk. A block is never written once it is set: a step fills new
/// ones, so sends, checkpoints and the restore point may go on reading the old.
struct ChunkValues {
  Bytes weights;
  /// The optimizer's arrays and the moving average. Each is empty until a step needs it.
  std::array<Bytes, kStoredArrays> state;
  /// `weights` in bfloat16, if they travel so and a task has made them. With a codec it is their
  /// quantised difference from the version `base`, if a step has made them.
  Bytes narrow;
  /// As in Data. Weights that no round of this run has changed are version 1.
  uint64_t version = 1;
  uint64_t base = 0;
};

/// The highest ChunkValues::version that there is when `round` begins.
constexpr uint64_t version_at(uint64_t round) { return round + 1; }

/// What the tasks of one round share.
struct RoundPlan {
  std::shared_ptr<const Placement> placement;
  BytePool pool;
  msg::Decision decision;
  /// As in ShardLayout.
  BytePool outbound = pool;
  /// Where a tensor's moving average goes on from. Its first is the weights before the step.
  enum class EmaStart : uint8_t { kNone, kWeights, kStored };
  /// Per tensor, or empty if the round moves no average.
  std::vector<EmaStart> ema_starts;
  /// 1 - ema_decay.
  float ema_rate = 0;
  /// With a codec, per tensor: its updates so far, which seed the rounding of this one.
  std::vector<uint64_t> updates;

  bool moves_ema(const Chunk& chunk) const;
};

/// The work on one chunk. It owns all that it touches, so any thread may run it, and it may
/// outlive its job.
struct ChunkTask {
  enum class Kind {
    /// The first input becomes the weights, or the state array that the decision names.
    kAdopt,
    /// Sums the inputs into `average`.
    kAverage,
    /// As kAverage, and adds up `squares`.
    kMeasure,
    /// Steps `values`: with `average` times `clip_factor` if there is one, else with the inputs.
    kStep,
    /// kMeasure, and then kStep as if the clip did not bind. It keeps `average`, in case it does.
    kMeasureAndStep,
    /// As kAverage, for the next task's `folded`.
    kFold,
    /// The weights stay, and their moving average goes on towards them.
    kUpdateEma,
    /// Combines the inputs into `average`, as `piece` says. It has no chunk.
    kReduce,
  };

  Kind kind = Kind::kStep;
  Epoch epoch = Epoch::kNone;
  uint32_t shard = 0;
  uint32_t chunk = 0;
  std::shared_ptr<const RoundPlan> plan;
  /// One for each of the decision's contributions. Empty where the slot pushed nothing.
  std::vector<Bytes> inputs;
  /// The scaled sum of the slots before the inputs. Empty if there are none.
  Bytes folded;
  ChunkValues values;
  /// For kStep, per segment. Nothing where no slot has a gradient.
  std::vector<std::optional<UpdateRule>> rules;
  Bytes average;
  float clip_factor = 1;
  /// Whether kStep is to leave the sum of its inputs in `average`, for a backup.
  bool keeps_sum = false;
  /// Whether to fill in `values.narrow`.
  bool narrows = false;
  /// The job's. An input of another size than its chunk has it, or else is bfloat16.
  Codec codec = Codec::None;
  /// For kReduce.
  msg::Reduce piece;

  ExactSum squares;
  /// The tensors for which no slot gave a value.
  std::vector<uint32_t> unchanged;
  /// A tensor whose summed gradient was not finite. The task stopped there.
  std::optional<uint32_t> non_finite;
  bool out_of_memory = false;

  bool measures() const { return kind == Kind::kMeasure || kind == Kind::kMeasureAndStep; }
  bool steps() const { return kind == Kind::kStep || kind == Kind::kMeasureAndStep; }
  const Chunk& layout() const { return plan->placement->chunks()[chunk]; }
  size_t bytes() const { return kind == Kind::kReduce ? piece.bytes : layout().bytes; }
  void run() noexcept;
  /// Throws if run() failed.
  void check(const JobSpec& spec) const;
};

/// For a summed gradient that is not finite, though no worker said so of its own.
DataError not_finite(const TensorSpec& tensor);

}  // namespace shardstep
