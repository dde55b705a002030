#include "server/embedding/row_rule.h"

#include <cmath>

namespace shardstep {

// Dampening and decoupled_weight_decay do nothing without momentum and weight_decay.
RowRule make_row_rule(OptimizerKind optimizer, const Hyperparameters& settings, uint64_t count) {
  const auto t = static_cast<double>(count);
  double rate = settings.lr;
  if (optimizer == OptimizerKind::SparseAdam) {
    rate = rate * std::sqrt(1 - std::pow(settings.beta2, t)) / (1 - std::pow(settings.beta1, t));
  } else if (optimizer != OptimizerKind::SGD) {
    rate /= 1 + (t - 1) * settings.lr_decay;
  }
  return {.optimizer = optimizer,
          .sign = settings.maximize ? -1.0F : 1.0F,
          .step_size = static_cast<float>(-rate),
          .mean_rate = static_cast<float>(1 - settings.beta1),
          .square_rate = static_cast<float>(1 - settings.beta2),
          .eps = static_cast<float>(settings.eps)};
}

}  // namespace shardstep
