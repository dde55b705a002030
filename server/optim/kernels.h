#pragma once

#include <array>
#include <cstddef>
#include <span>

#include "server/optim/update_rule.h"

// The arithmetic of a step, dispatched to the best Highway target at run time. Every target gives
// the same bits, and an element's result does not depend on where in a call it falls. Pointers
// need only a float's alignment.

namespace shardstep::kernels {

/// (folded + slots[0] * slot_scale + slots[1] * slot_scale + ...) * sum_scale, in that order.
struct GradientSum {
  std::span<const float* const> slots;
  float slot_scale = 1;
  float sum_scale = 1;
  /// The sum of earlier slots, if any. With it, `slots` may be empty.
  const float* folded = nullptr;
};

struct Parameters {
  const float* weights = nullptr;
  /// May be `weights` itself.
  float* new_weights = nullptr;
  /// Only those in UpdateRule::arrays are touched. These too may be the same.
  std::array<const float*, kStateArrays> state{};
  std::array<float*, kStateArrays> new_state{};
  /// Unless they are null, the moving average goes `ema_rate` of the way to the new weights.
  const float* ema = nullptr;
  float* new_ema = nullptr;
  float ema_rate = 0;
};

/// Sums the gradients and applies `rule`, in one pass. Stops, and returns false, before it would
/// apply a sum that is not finite.
[[nodiscard]] bool step(const UpdateRule& rule, const GradientSum& gradient,
                        const Parameters& parameters, size_t count);

/// Only the moving average's part of step(), with `new_weights` as they are.
void update_ema(const Parameters& parameters, size_t count);

void sum(const GradientSum& gradient, float* out, size_t count);

/// In double precision and in a fixed order. It is finite if the values are.
double sum_of_squares(const float* values, size_t count);

}  // namespace shardstep::kernels
