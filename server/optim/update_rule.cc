#include "server/optim/update_rule.h"

#include <cmath>

namespace shardstep {

UpdateRule make_rule(OptimizerKind optimizer, const Hyperparameters& settings, uint64_t step,
                     uint8_t existing) {
  const auto rounded = [](double value) { return static_cast<float>(value); };
  const auto t = static_cast<double>(step);
  const uint8_t arrays = state_arrays_used(optimizer, settings);
  UpdateRule rule{
      .optimizer = optimizer,
      .arrays = arrays,
      .new_arrays = static_cast<uint8_t>(arrays & ~existing),
      .maximize = settings.maximize,
      .nesterov = settings.nesterov,
      .l2 = rounded(settings.weight_decay),
      .step_size = rounded(-settings.lr),
      .momentum = rounded(settings.momentum),
      .eps = rounded(settings.eps),
  };
  switch (optimizer) {
    case OptimizerKind::SGD:
      // The first momentum step takes the whole gradient, whatever the dampening.
      rule.mean_rate = rule.new_arrays != 0 ? 1 : rounded(1 - settings.dampening);
      break;
    case OptimizerKind::Adam:
    case OptimizerKind::AdamW:
      if (settings.decoupled_weight_decay) {
        rule.shrink = rounded(1 - settings.lr * settings.weight_decay);
        rule.l2 = 0;
      }
      rule.step_size = rounded(-settings.lr / (1 - std::pow(settings.beta1, t)));
      rule.mean_rate = rounded(1 - settings.beta1);
      rule.square_decay = rounded(settings.beta2);
      rule.square_rate = rounded(1 - settings.beta2);
      rule.root_correction = rounded(std::sqrt(1 - std::pow(settings.beta2, t)));
      break;
    case OptimizerKind::Adagrad:
      rule.step_size = rounded(-settings.lr / (1 + (t - 1) * settings.lr_decay));
      rule.initial_state = rounded(settings.initial_accumulator_value);
      break;
    case OptimizerKind::RMSprop:
      rule.square_decay = rounded(settings.alpha);
      rule.square_rate = rule.mean_rate = rounded(1 - settings.alpha);
      break;
    case OptimizerKind::SparseAdam:
    case OptimizerKind::RowwiseAdagrad:
    case OptimizerKind::OnWorkers:
    case OptimizerKind::None:
      break;  // Servers take no dense step for these.
  }
  return rule;
}

}  // namespace shardstep
