#pragma once

#include <atomic>
#include <functional>
#include <unordered_map>
#include <vector>

#include "shardstep/distributed_optimizer.h"
#include "worker/core/worker_core.h"
#include "worker/torch/local_optimizer.h"
#include "worker/torch/optimizer_translator.h"

namespace shardstep {

/// For a contiguous tensor on the host that is in no manifest: int64 ids, or float32 rows.
TensorView plain_view(const at::Tensor& of);

/// Shows the core a LibTorch model and optimizer, and hooks into autograd for it.
class TorchModel final : public ModelAdapter {
 public:
  /// `optimizer` must outlive it. So must `local`, which is the one that steps if the servers do
  /// not. `stock` is null for a class that they lack.
  TorchModel(ModelTensors tensors, bool with_buffers, torch::optim::Optimizer& optimizer,
             const OptimizerTranslator* stock, LocalOptimizer* local = nullptr);
  ~TorchModel() override { unhook(); }

  const std::vector<TensorSpec>& manifest() const { return manifest_; }
  const at::Tensor& parameter(size_t tensor) const { return parameters_.at(tensor); }
  /// The parameters and buffers as they are now, in the manifest's order.
  std::vector<at::Tensor> tensors() const;
  /// Throws UsageError if the model does not have it.
  uint32_t index_of(const at::Tensor& parameter) const;
  /// `tensor` is the manifest's entry that `of` belongs to. Throws UsageError.
  TensorView view(const at::Tensor& of, size_t tensor) const;
  /// Throws UsageError for a table that is not the model's.
  WantedRows numbered(const DistributedOptimizer::TableIds& ids) const;

  /// From now on reports each gradient of the optimizer's parameters, also of those that it gains
  /// or that are unfrozen later.
  void hook(WorkerCore& core);
  void unhook();

  std::vector<TensorView> values() override;
  std::vector<TensorView> gradients() override;
  ParameterGroups groups() override;
  void set_group(size_t group, const Hyperparameters& settings) override;
  std::vector<RemoteSubmodule> remote_parts() override { return remotes_; }
  std::optional<std::string> replaced_parameter() override;
  TensorView create_gradient(uint32_t tensor) override;
  void scale_gradients(double factor) override;
  void mark_written(std::span<const uint32_t> tensors) override;
  double gradient_norm() override;
  std::vector<StateTensor> optimizer_state() override;
  void load_optimizer_state(std::span<const TensorSpec> tensors, const FillState& fill) override;
  RowGradient sparse_gradient(uint32_t tensor) override;
  void write_rows(const RowBlock& rows) override;
  void begin_slot(uint64_t seed) override;

 private:
  /// Returns false for a further name of a tensor that is already there.
  bool add(const std::string& name, const at::Tensor& tensor, TensorKind kind);
  void hook_parameter(uint32_t tensor);
  /// Has the core average the gradients before this backward returns.
  void watch_backward();
  Hyperparameters settings_of(const torch::optim::OptimizerOptions& options) const;
  bool is_sparse(uint32_t tensor) const { return manifest_[tensor].kind == TensorKind::Sparse; }
  uint32_t index_of_table(size_t table) const {
    return static_cast<uint32_t>(manifest_.size() - tables_.size() + table);
  }

  torch::optim::Optimizer& optimizer_;
  const OptimizerTranslator* stock_;
  LocalOptimizer* local_;
  /// The backward whose end is awaited.
  std::atomic<int> watched_task_ = -1;
  std::function<NamedTensors()> list_buffers_;
  std::function<std::vector<at::Tensor>()> list_parameters_;
  std::vector<TensorSpec> manifest_;
  std::unordered_map<const void*, uint32_t> indices_;
  std::vector<at::Tensor> parameters_;
  std::vector<Table*> tables_;
  std::vector<RemoteSubmodule> remotes_;
  /// Where each table finds the WorkerCore. A table may be gone before this is.
  std::vector<std::shared_ptr<WorkerCore*>> bindings_;
  /// For each listed buffer, whether it is the first name of its tensor.
  std::vector<bool> is_first_name_;
  WorkerCore* core_ = nullptr;
  /// Per parameter: removes its hook, if it has one.
  std::vector<std::function<void()>> unhooks_;
};

}  // namespace shardstep
