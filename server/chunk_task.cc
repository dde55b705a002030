#include "server/chunk_task.h"

#include <algorithm>
#include <cmath>
#include <new>

#include "server/kernels.h"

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

/// Pooled blocks hold old data, and the gaps between packed segments go out on the wire too.
Bytes new_block(const ChunkTask& task) {
  const Chunk& chunk = task.layout();
  return chunk.segments.size() > 1 ? task.plan->pool.take_zeroed(chunk.bytes)
                                   : task.plan->pool.take(chunk.bytes);
}

void adopt(ChunkTask& task) {
  const msg::Decision& decision = task.plan->decision;
  Bytes& target = decision.operation == Operation::SetState ? task.values.state.at(decision.array)
                                                            : task.values.weights;
  target = task.plan->pool.take_copy(task.inputs.front());
}

void average(ChunkTask& task) {
  const msg::Decision& decision = task.plan->decision;
  task.average = new_block(task);
  for (const Segment& segment : task.layout().segments) {
    const auto gradients = gradients_of(task, segment);
    auto* out = task.average.at<float>(segment.offset);
    if (gradients.empty()) {
      std::fill_n(out, segment.count, 0.0F);
      task.unchanged.push_back(segment.tensor);
      continue;
    }
    kernels::sum({gradients, decision.slot_scale, decision.unscale}, out, segment.count);
    if (task.kind != ChunkTask::Kind::kMeasure) continue;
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

std::array<float*, kStateArrays> prepare_state(ChunkTask& task, const Segment& segment,
                                               const UpdateRule& rule) {
  std::array<float*, kStateArrays> state{};
  for (size_t array = 0; array < kStateArrays; ++array) {
    if (!has_array(rule.arrays, array)) continue;
    Bytes& block = task.values.state[array];
    if (block.empty()) block = task.plan->pool.take_zeroed(task.layout().bytes);
    state[array] = block.at<float>(segment.offset);
    if (has_array(rule.new_arrays, array)) {
      std::fill_n(state[array], segment.count, rule.initial_state);
    }
  }
  return state;
}

void step(ChunkTask& task) {
  const msg::Decision& decision = task.plan->decision;
  const bool clipped = !task.average.empty();
  const Bytes new_weights = new_block(task);
  for (const Segment& segment : task.layout().segments) {
    const auto& rule = task.plan->rules[segment.tensor];
    const auto gradients = clipped
                               ? std::vector<const float*>{task.average.at<float>(segment.offset)}
                               : gradients_of(task, segment);
    const auto* from = task.values.weights.at<float>(segment.offset);
    auto* to = new_weights.at<float>(segment.offset);
    if (!rule || gradients.empty()) {
      std::copy_n(from, segment.count, to);
      task.unchanged.push_back(segment.tensor);
      continue;
    }
    const kernels::GradientSum sum{gradients, clipped ? 1 : decision.slot_scale,
                                   clipped ? task.clip_factor : decision.unscale};
    if (!kernels::step(*rule, sum, {from, to, prepare_state(task, segment, *rule)},
                       segment.count)) {
      task.non_finite = segment.tensor;
      return;
    }
  }
  task.average = {};
  task.values.weights = new_weights;  // The old block is warm, and the next task will get it.
}

}  // namespace

void ChunkTask::run() noexcept {
  try {
    if (kind == Kind::kAdopt) {
      adopt(*this);
    } else if (kind == Kind::kStep) {
      step(*this);
    } else {
      shardstep::average(*this);
    }
  } catch (const std::bad_alloc&) {
    out_of_memory = true;
  }
  inputs.clear();
}

}  // namespace shardstep
