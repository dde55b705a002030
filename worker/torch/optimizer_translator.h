#pragma once

#include <array>
#include <memory>

#include <torch/optim/optimizer.h>

#include "common/job/hyperparameters.h"

namespace shardstep {

/// One parameter's optimizer state, with the arrays in the order of state_array_names().
struct ParameterState {
  int64_t step = 0;
  std::array<at::Tensor, kStateArrays> arrays;
};

/// Translates between one of the torch::optim classes and the servers' terms.
class OptimizerTranslator {
 public:
  /// Null unless `optimizer` is exactly one of the supported classes.
  static const OptimizerTranslator* find(const torch::optim::Optimizer& optimizer);
  /// The same, but it throws UsageError.
  static const OptimizerTranslator& of(const torch::optim::Optimizer& optimizer);

  virtual ~OptimizerTranslator() = default;
  virtual OptimizerKind kind() const = 0;
  virtual Hyperparameters settings(const torch::optim::OptimizerOptions& options) const = 0;
  virtual void apply(const Hyperparameters& settings,
                     torch::optim::OptimizerOptions& options) const = 0;
  virtual ParameterState read(const torch::optim::OptimizerParamState& state) const = 0;
  virtual std::unique_ptr<torch::optim::OptimizerParamState> make_state(
      const ParameterState& state) const = 0;
  /// A new optimizer of this class with the parameter groups of `like`, and no state.
  virtual std::unique_ptr<torch::optim::Optimizer> make(
      const torch::optim::Optimizer& like) const = 0;
};

}  // namespace shardstep
