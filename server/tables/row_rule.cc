#include "server/tables/row_rule.h"

#include <cmath>

namespace shardstep {

bool steps_rows(OptimizerKind optimizer) {
  return optimizer == OptimizerKind::SGD || optimizer == OptimizerKind::Adagrad ||
         optimizer == OptimizerKind::RowwiseAdagrad || optimizer == OptimizerKind::SparseAdam;
}

// Dampening and decoupled_weight_decay do nothing without momentum and weight_decay.
std::optional<std::string_view> unsupported_for_rows(const Hyperparameters& settings) {
  if (settings.weight_decay != 0) return "weight_decay";
  if (settings.momentum != 0) return "momentum";
  if (settings.nesterov) return "nesterov";
  if (settings.amsgrad) return "amsgrad";
  if (settings.centered) return "centered";
  return std::nullopt;
}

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
