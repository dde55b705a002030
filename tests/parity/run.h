#pragma once

#include <deque>
#include <functional>
#include <set>

#include <torch/optim.h>

#include "common/job/hyperparameters.h"
#include "shardstep/distributed_optimizer.h"
#include "tests/parity/net.h"
#include "worker/torch/optimizer_translator.h"
#include "worker/torch/safetensors_io.h"

namespace shardstep::parity {

using Tensors = std::vector<at::Tensor>;

/// One rank's run of one case, as in backends.py.
class Run {
 public:
  Run(TensorMap given, Options options) : given_(std::move(given)), options_(std::move(options)) {
    options_.chunk_bytes = 16384;
    reset_model(/*counts_positives=*/true);
  }

  void reset_model(bool counts_positives) {
    model = std::make_shared<Net>(rank(), counts_positives);
    const at::NoGradGuard no_grad;
    for (const auto& [name, tensor] : named_parameters()) tensor.copy_(given_.at(name));
  }

  /// Each tied one once.
  NamedTensors named_parameters() const {
    NamedTensors named = model->named_parameters().pairs();
    std::set<const void*> seen;
    std::erase_if(named,
                  [&](auto& p) { return !seen.insert(p.second.unsafeGetTensorImpl()).second; });
    return named;
  }

  Tensors parameters(
      const std::function<bool(const std::string&, const at::Tensor&)>& keep = {}) const {
    Tensors tensors;
    for (const auto& [name, tensor] : named_parameters()) {
      if (!keep || keep(name, tensor)) tensors.push_back(tensor);
    }
    return tensors;
  }

  DistributedOptimizer& start(torch::optim::Optimizer&& stock) {
    Options options = options_;
    options.name += "-" + std::to_string(optimizers_.size());
    return optimizers_.emplace_back(*model, std::move(stock), options);
  }

  at::Tensor inputs(int batch) const { return given_.at("inputs")[batch]; }
  at::Tensor targets(int batch) const { return given_.at("targets")[batch]; }

  at::Tensor loss(int batch, bool use_branch = true) const {
    const at::Tensor outputs = model->forward(inputs(batch).to(model->scale.dtype()), use_branch);
    return at::mse_loss(outputs.to(at::kFloat), targets(batch));
  }

  void train(DistributedOptimizer& optimizer, int begin, int end,
             const std::function<void()>& after_step = {}) const {
    for (int step = begin; step < end; ++step) {
      optimizer.zero_grad();
      loss(step).backward();
      optimizer.step();
      if (after_step) after_step();
    }
  }

  /// Every weight, buffer and piece of optimizer state, under the names that backends.py gives.
  TensorMap finish() {
    TensorMap result = observed;
    for (const auto& [name, tensor] : named_parameters()) result[name] = tensor;
    for (const auto& buffer : model->named_buffers()) result[buffer.key()] = buffer.value();
    for (size_t number = 0; number < optimizers_.size(); ++number) {
      add_state(*optimizers_[number].state_dict(), "state." + std::to_string(number), result);
      optimizers_[number].close();
    }
    return result;
  }

  std::shared_ptr<Net> model;
  TensorMap observed;

 private:
  static void add_state(const torch::optim::Optimizer& optimizer, const std::string& prefix,
                        TensorMap& result) {
    const OptimizerTranslator& stock = OptimizerTranslator::of(optimizer);
    int index = 0;
    for (const auto& group : optimizer.param_groups()) {
      for (const at::Tensor& parameter : group.params()) {
        const std::string name = prefix + "." + std::to_string(index++) + ".";
        const auto found = optimizer.state().find(parameter.unsafeGetTensorImpl());
        if (found == optimizer.state().end()) continue;
        const ParameterState state = stock.read(*found->second);
        if (stock.kind() != OptimizerKind::SGD) result[name + "step"] = torch::tensor(state.step);
        for (size_t i = 0; i < kStateArrays; ++i) {
          if (!state.arrays[i].defined()) continue;
          result[name + std::string(state_array_names(stock.kind())[i])] = state.arrays[i];
        }
      }
    }
  }

  TensorMap given_;
  Options options_;
  std::deque<DistributedOptimizer> optimizers_;
};

}  // namespace shardstep::parity
