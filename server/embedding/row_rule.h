#pragma once

#include <cstdint>

#include "common/job/hyperparameters.h"

namespace shardstep {

/// The scalars of one update of a tensor's rows. As in torch.optim, they are worked out in double
/// precision and then rounded once.
struct RowRule {
  OptimizerKind optimizer = OptimizerKind::SGD;
  /// Multiplies the gradient: -1 to maximize.
  float sign = 1;
  /// Minus the learning rate, with SparseAdam's bias corrections or Adagrad's decay.
  float step_size = 0;
  /// 1 - beta1 and 1 - beta2.
  float mean_rate = 0;
  float square_rate = 0;
  float eps = 0;
};

/// The rule for a tensor's update number `count`, from 1.
RowRule make_row_rule(OptimizerKind optimizer, const Hyperparameters& settings, uint64_t count);

}  // namespace shardstep
