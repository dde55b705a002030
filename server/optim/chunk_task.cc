#include "server/optim/chunk_task.h"

#include <algorithm>
#include <cmath>
#include <new>

#include "common/base/arithmetic.h"
#include "common/base/text.h"
#include "common/wire/bf16_payload.h"
#include "common/wire/combine.h"
#include "common/wire/quantize.h"
#include "server/optim/kernels.h"

namespace shardstep {
namespace {

/// The gradients that the slots gave for `segment`, in slot order.
std::vector<const float*> gradients_of(const ChunkTask& task, const Segment& segment) {
  std::vector<const float*> gradients;
  for (size_t i = 0; i < task.inputs.size(); ++i) {
    if (!task.inputs[i].empty() &&
        task.plan->decision.contributions[i].present[segment.tensor] != 0) {
      gradients.push_back(task.inputs[i].at<float>(segment.offset));
    }
  }
  return gradients;
}

const float* folded_for(const ChunkTask& task, const Segment& segment) {
  return task.folded.empty() ? nullptr : task.folded.at<float>(segment.offset);
}

/// Pooled blocks hold old data, and the gaps between packed segments go out on the wire too.
Bytes new_block(const ChunkTask& task, const BytePool& pool) {
  const Chunk& chunk = task.layout();
  return chunk.segments.size() > 1 ? pool.take_zeroed(chunk.bytes) : pool.take(chunk.bytes);
}

const BytePool& pool_for_weights(const ChunkTask& task) {
  return task.narrows ? task.plan->pool : task.plan->outbound;
}

void renew_ema(const ChunkTask& task, ChunkValues& next) {
  if (task.plan->moves_ema(task.layout())) next.state[kEmaArray] = new_block(task, task.plan->pool);
}

/// Points the kernel at a segment's weights and moving average, before and after the task.
kernels::Parameters weights_of(const ChunkTask& task, const ChunkValues& next,
                               const Segment& segment) {
  using Start = RoundPlan::EmaStart;
  kernels::Parameters parameters{task.values.weights.at<float>(segment.offset),
                                 next.weights.at<float>(segment.offset)};
  const std::vector<Start>& starts = task.plan->ema_starts;
  if (starts.empty() || starts[segment.tensor] == Start::kNone) return parameters;
  const Bytes& stored = task.values.state[kEmaArray];
  const bool goes_on = starts[segment.tensor] == Start::kStored && !stored.empty();
  parameters.ema = goes_on ? stored.at<float>(segment.offset) : parameters.weights;
  parameters.new_ema = next.state[kEmaArray].at<float>(segment.offset);
  parameters.ema_rate = task.plan->ema_rate;
  return parameters;
}

/// Takes up `next`, whose weights no optimizer has made.
void replace_values(ChunkTask& task, ChunkValues next) {
  if (task.plan->moves_ema(task.layout())) {
    renew_ema(task, next);
    for (const Segment& segment : task.layout().segments)
      kernels::update_ema(weights_of(task, next, segment), segment.count);
  }
  task.values = std::move(next);
}

void adopt(ChunkTask& task) {
  const msg::Decision& decision = task.plan->decision;
  if (decision.operation == Operation::SetState) {
    task.values.state.at(decision.array) = task.plan->pool.take_copy(task.inputs.front());
  } else {
    replace_values(task, {.weights = pool_for_weights(task).take_copy(task.inputs.front()),
                          .state = task.values.state,
                          .version = version_at(decision.round + 1)});
  }
}

void average(ChunkTask& task) {
  const msg::Decision& decision = task.plan->decision;
  const bool is_sent = task.kind == ChunkTask::Kind::kAverage;
  task.average = new_block(task, is_sent ? task.plan->outbound : task.plan->pool);
  for (const Segment& segment : task.layout().segments) {
    const auto gradients = gradients_of(task, segment);
    auto* out = task.average.at<float>(segment.offset);
    const float* folded = folded_for(task, segment);
    if (gradients.empty() && folded == nullptr) {
      // Only -0 leaves the bits of whatever is added to it.
      std::fill_n(out, segment.count, task.kind == ChunkTask::Kind::kFold ? -0.0F : 0.0F);
      task.unchanged.push_back(segment.tensor);
      continue;
    }
    kernels::sum({gradients, decision.slot_scale, decision.unscale, folded}, out, segment.count);
    if (!task.measures()) continue;
    for (size_t first = 0; first < segment.count; first += kBlockElements) {
      const double squares =
          kernels::sum_of_squares(out + first, std::min(kBlockElements, segment.count - first));
      if (!std::isfinite(squares)) {
        task.non_finite = segment.tensor;
        return;
      }
      task.squares.add(squares);
    }
  }
}

/// Points the kernel at a segment's arrays, and carries over those that it will not write.
kernels::Parameters prepare(const ChunkTask& task, const ChunkValues& to, const Segment& segment,
                            const UpdateRule* rule) {
  const ChunkValues& from = task.values;
  kernels::Parameters parameters = weights_of(task, to, segment);
  if (rule == nullptr) std::copy_n(parameters.weights, segment.count, parameters.new_weights);
  for (size_t array = 0; array < kStateArrays; ++array) {
    if (to.state[array].data() == from.state[array].data()) continue;
    float* target = parameters.new_state[array] = to.state[array].at<float>(segment.offset);
    const bool used = rule != nullptr && has_array(rule->arrays, array);
    if (from.state[array].empty() || (used && has_array(rule->new_arrays, array))) {
      std::fill_n(target, segment.count, used ? rule->initial_state : 0);
      parameters.state[array] = target;
      continue;
    }
    parameters.state[array] = from.state[array].at<float>(segment.offset);
    if (!used) std::copy_n(parameters.state[array], segment.count, target);
  }
  return parameters;
}

/// The master weights become just what the workers will make of the difference, so there is no
/// second copy to keep. Stochastic rounding leaves each update right on average.
void round_update(const ChunkTask& task, ChunkValues& next) {
  const std::vector<Segment>& segments = task.layout().segments;
  next.narrow = quantize(task.codec, segments,
                         {.values = next.weights,
                          .base = task.values.weights,
                          .seed = [&](uint32_t tensor) { return task.plan->updates[tensor]; }},
                         task.plan->outbound);
  // An infinite weight, such as a mask, has no finite change. Its chunk then travels whole.
  if (!is_finite(task.codec, segments, next.narrow)) return void(next.narrow = {});
  next.weights =
      dequantize(task.codec, segments, next.narrow, task.values.weights, task.plan->pool);
  next.base = task.values.version;
}

void step(ChunkTask& task) {
  const msg::Decision& decision = task.plan->decision;
  const bool clipped = !task.average.empty();
  task.unchanged.clear();
  ChunkValues next{.weights = new_block(task, pool_for_weights(task)),
                   .state = task.values.state,
                   .version = version_at(decision.round + 1)};
  for (size_t array = 0; array < kStateArrays; ++array) {
    const auto uses = [&](const auto& rule) { return rule && has_array(rule->arrays, array); };
    if (std::any_of(task.rules.begin(), task.rules.end(), uses))
      next.state[array] = new_block(task, task.plan->pool);
  }
  renew_ema(task, next);
  for (size_t i = 0; i < task.rules.size(); ++i) {
    const Segment& segment = task.layout().segments[i];
    const auto& rule = task.rules[i];
    const auto gradients = clipped
                               ? std::vector<const float*>{task.average.at<float>(segment.offset)}
                               : gradients_of(task, segment);
    const float* folded = clipped ? nullptr : folded_for(task, segment);
    if (!rule || (gradients.empty() && folded == nullptr)) {
      kernels::update_ema(prepare(task, next, segment, nullptr), segment.count);
      task.unchanged.push_back(segment.tensor);
      continue;
    }
    const kernels::GradientSum sum{gradients, clipped ? 1 : decision.slot_scale,
                                   clipped ? task.clip_factor : decision.unscale, folded};
    if (!kernels::step(*rule, sum, prepare(task, next, segment, &*rule), segment.count)) {
      task.non_finite = segment.tensor;
      return;
    }
  }
  if (!task.measures() && !task.keeps_sum) task.average = {};
  if (task.narrows && task.codec != Codec::None) round_update(task, next);
  task.values = std::move(next);
}

void reduce(ChunkTask& task) {
  const msg::Reduce& piece = task.piece;
  const BytePool& pool = task.plan->pool;
  const bool is_coded = piece.codec != Codec::None;
  task.average = (is_coded ? pool : task.plan->outbound).take_rounded(piece.bytes);
  if (piece.dtype != DType::Float32 || piece.combiner != Combiner::Sum)
    return combine(piece, task.inputs, task.average);
  std::vector<const float*> shares;
  shares.reserve(task.inputs.size());
  const auto whole = one_segment(piece.bytes);
  for (Bytes& share : task.inputs) {
    if (share.size() != piece.bytes) share = dequantize(piece.codec, whole, share, {}, pool);
    shares.push_back(share.at<float>());
  }
  kernels::sum({shares, piece.scale}, task.average.at<float>(), piece.bytes / sizeof(float));
  if (!is_coded) return;
  // A shard cannot tell which of a script's tensors a piece is, so it has no error to feed back.
  const auto seed = [&](uint32_t) { return mix_bits(piece.sequence) + piece.piece; };
  task.average =
      quantize(piece.codec, whole, {.values = task.average, .seed = seed}, task.plan->outbound);
}

/// Makes each input float32, and gives it its contribution's weight.
void decode_inputs(ChunkTask& task) {
  const Chunk& chunk = task.layout();
  const BytePool& pool = task.plan->pool;
  for (size_t i = 0; i < task.inputs.size(); ++i) {
    Bytes& input = task.inputs[i];
    if (input.empty() || chunk.is_buffer) continue;
    if (input.size() != chunk.bytes) {
      input = task.codec == Codec::None ? from_bf16(input, pool)
                                        : dequantize(task.codec, chunk.segments, input, {}, pool);
    }
    const float weight = task.plan->decision.contributions[i].weight;
    if (weight == 1) continue;
    const Bytes plain = std::exchange(input, pool.take(chunk.bytes));
    const std::array<const float*, 1> alone = {plain.at<float>()};
    kernels::sum({alone, weight}, input.at<float>(), chunk.bytes / sizeof(float));
  }
}

}  // namespace

bool RoundPlan::moves_ema(const Chunk& chunk) const {
  return !ema_starts.empty() &&
         std::any_of(chunk.segments.begin(), chunk.segments.end(), [&](const Segment& segment) {
           return ema_starts[segment.tensor] != EmaStart::kNone;
         });
}

void ChunkTask::run() noexcept {
  try {
    if (kind != Kind::kReduce) decode_inputs(*this);
    if (kind == Kind::kReduce) {
      reduce(*this);
    } else if (kind == Kind::kAdopt) {
      adopt(*this);
    } else if (kind == Kind::kUpdateEma) {
      replace_values(*this, values);
    } else {
      if (kind != Kind::kStep || keeps_sum) shardstep::average(*this);
      if (steps() && !non_finite) step(*this);
    }
    if (narrows && codec == Codec::None && values.narrow.empty())
      values.narrow = to_bf16(values.weights, plan->outbound);
  } catch (const std::bad_alloc&) {
    out_of_memory = true;
  }
  inputs.clear();
  folded = {};
}

void ChunkTask::check(const JobSpec& spec) const {
  if (out_of_memory) throw UnavailableError("it ran out of memory.");
  if (non_finite) throw not_finite(spec.tensors[*non_finite]);
}

DataError not_finite(const TensorSpec& tensor) {
  return DataError(
      "the summed gradient of " + quote(tensor.name) +
      " is not finite, though no worker reported that its own was not. It was not applied.");
}

}  // namespace shardstep
