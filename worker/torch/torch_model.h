#pragma once

#include <functional>
#include <unordered_map>
#include <vector>

#include "shardstep/distributed_optimizer.h"
#include "worker/core/replica.h"
#include "worker/torch/stock_optimizer.h"

namespace shardstep {

/// Shows the core a LibTorch model and optimizer, and hooks into autograd for it.
class TorchModel final : public Model {
 public:
  /// `optimizer` must outlive it.
  TorchModel(ModelTensors tensors, bool with_buffers, torch::optim::Optimizer& optimizer,
             const StockOptimizer& stock);
  ~TorchModel() override { unhook(); }

  const std::vector<TensorSpec>& manifest() const { return manifest_; }
  const at::Tensor& parameter(size_t tensor) const { return parameters_.at(tensor); }
  /// Throws UsageError if the model does not have it.
  uint32_t index_of(const at::Tensor& parameter) const;
  /// `tensor` is the manifest's entry that `of` belongs to. Throws UsageError.
  TensorView view(const at::Tensor& of, size_t tensor) const;

  /// From now on reports each gradient of the optimizer's parameters, also of those that it gains
  /// or that are unfrozen later.
  void hook(Replica& replica);
  void unhook();

  std::vector<TensorView> values() override;
  std::vector<TensorView> gradients() override;
  Groups groups() override;
  void set_group(size_t group, const Hyperparameters& settings) override;
  TensorView create_gradient(uint32_t tensor) override;
  void scale_gradients(double factor) override;
  void mark_written(std::span<const uint32_t> tensors) override;

 private:
  /// Returns false for a further name of a tensor that is already there.
  bool add(const std::string& name, const at::Tensor& tensor, TensorKind kind);
  void hook_parameter(uint32_t tensor);

  torch::optim::Optimizer& optimizer_;
  const StockOptimizer& stock_;
  std::function<NamedTensors()> list_buffers_;
  std::vector<TensorSpec> manifest_;
  std::unordered_map<const void*, uint32_t> indices_;
  std::vector<at::Tensor> parameters_;
  /// For each listed buffer, whether it is the first name of its tensor.
  std::vector<bool> is_first_name_;
  Replica* replica_ = nullptr;
  /// Per parameter: removes its hook, if it has one.
  std::vector<std::function<void()>> unhooks_;
};

}  // namespace shardstep
