#pragma once

#include <cstdint>

#include "common/job/hyperparameters.h"

namespace shardstep {

/// The scalars of one tensor's update. As in torch.optim, they are worked out in double precision
/// and then rounded once.
struct UpdateRule {
  OptimizerKind optimizer = OptimizerKind::SGD;
  /// The state arrays that the update uses, and those of them that it is the first to use.
  uint8_t arrays = 0;
  uint8_t new_arrays = 0;
  /// What a new array is filled with.
  float initial_state = 0;

  bool maximize = false;
  bool nesterov = false;
  /// Times the weight, added to the gradient.
  float l2 = 0;
  /// Multiplies the weight first: decoupled weight decay.
  float shrink = 1;
  /// Minus the learning rate, with Adam's bias correction or Adagrad's decay.
  float step_size = 0;
  float momentum = 0;
  /// The gradient's weight in the first moment: 1 - dampening, 1 - beta1 or 1 - alpha.
  float mean_rate = 0;
  /// The weights of the old value and of the squared gradient in the second moment.
  float square_decay = 1;
  float square_rate = 1;
  /// The square root of Adam's second bias correction.
  float root_correction = 1;
  float eps = 0;
};

/// The rule for a tensor's update number `step`, counted from 1. `existing` has a bit for each
/// state array that the tensor already has.
UpdateRule make_rule(OptimizerKind optimizer, const Hyperparameters& settings, uint64_t step,
                     uint8_t existing);

}  // namespace shardstep
