#pragma once

#include <cstdint>
#include <string>
#include <utility>

#include <torch/nn/module.h>
#include <torch/nn/pimpl.h>

namespace shardstep {

class WorkerCore;

/// The settings of the optimizer are those of torch.optim.
struct TableOptions {
  /// "sgd", "adagrad", "rowwise_adagrad" or "sparse_adam".
  std::string optimizer = "adagrad";
  double lr = 0.01;
  /// Negative for the optimizer's usual one.
  double eps = -1;
  double beta1 = 0.9;
  double beta2 = 0.999;
  double lr_decay = 0;
  double initial_accumulator_value = 0;
  /// A new row is normal noise, which depends only on these, the table's name and the row's id.
  double init_std = 1;
  uint64_t seed = 0;
};

/// Rows that live only on the servers, with any int64 for an id. A table trains with the
/// DistributedOptimizer whose model it is part of. A row is stored once it has had a gradient.
class Table : public torch::nn::Module {
 public:
  /// Throws UsageError.
  Table(std::string name, int64_t dim, TableOptions settings);

  const std::string& table_name() const { return name_; }
  int64_t dim() const { return dim_; }

  /// Those from `lr` to `lr_decay` may be changed between steps.
  TableOptions options;

 protected:
  /// Each id's place among some rows, and those rows, on the device of the ids.
  std::pair<at::Tensor, at::Tensor> look_up(const at::Tensor& ids);

 private:
  friend class TorchModel;
  at::Tensor on_host(const at::Tensor& ids) const;

  std::string name_;
  int64_t dim_;
  /// Null unless it is in an open job.
  std::shared_ptr<WorkerCore*> core_ = std::make_shared<WorkerCore*>();
  uint32_t index_ = 0;
};

class EmbeddingImpl : public Table {
 public:
  EmbeddingImpl(std::string name, int64_t dim, TableOptions settings = {})
      : Table(std::move(name), dim, std::move(settings)) {}

  at::Tensor forward(const at::Tensor& ids);
};
TORCH_MODULE(Embedding);

class EmbeddingBagImpl : public Table {
 public:
  /// `mode` is "sum", "mean" or "max".
  EmbeddingBagImpl(std::string name, int64_t dim, TableOptions settings = {},
                   const std::string& mode = "mean");

  /// Without `offsets`, each row of the matrix `ids` is a bag.
  at::Tensor forward(const at::Tensor& ids, const at::Tensor& offsets = {},
                     const at::Tensor& per_sample_weights = {});

 private:
  int64_t mode_;
};
TORCH_MODULE(EmbeddingBag);

}  // namespace shardstep
