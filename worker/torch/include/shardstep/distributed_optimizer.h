#pragma once

#include <concepts>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <type_traits>
#include <typeinfo>
#include <utility>
#include <vector>

#include <torch/nn/module.h>
#include <torch/optim/optimizer.h>

#include "shardstep/embedding.h"
#include "shardstep/error.h"
#include "shardstep/job.h"
#include "shardstep/options.h"
#include "shardstep/remote_module.h"

namespace shardstep {

using NamedTensors = std::vector<std::pair<std::string, at::Tensor>>;

/// A model that is not a torch::nn::Module, such as a TorchScript one. A tensor that is listed
/// twice is a tied one.
struct ModelTensors {
  NamedTensors parameters;
  /// Called at every step, since a model may rebind its buffers. May be empty.
  std::function<NamedTensors()> buffers;
  /// The parameters that get sparse gradients, as those of an embedding with sparse(true) do.
  std::vector<at::Tensor> sparse;
  /// They must outlive the optimizer.
  std::vector<Table*> tables;
  /// Each with the name that it has in the model.
  std::vector<std::pair<std::string, const RemoteModuleImpl*>> remotes;
  /// Called at every step, to notice a parameter that has been replaced. May be empty.
  std::function<std::vector<at::Tensor>()> current_parameters;
};

/// `model` must outlive the result.
ModelTensors tensors_of(const torch::nn::Module& model);

/// Trains a model together with the other workers of a job, with the results that
/// DistributedDataParallel would give. Options::step_on says where the optimizer runs.
///
///     shardstep::DistributedOptimizer optimizer(*model, torch::optim::AdamW(model->parameters()));
///     for (const auto& batch : *loader) {
///       optimizer.zero_grad();
///       loss_fn(model->forward(batch.data), batch.target).backward();
///       optimizer.step();
///     }
///     optimizer.close();
///
/// Its calls throw shardstep::Error. Every rank makes the same calls in the same order, except
/// where one says otherwise.
class DistributedOptimizer final : public torch::optim::Optimizer {
 public:
  /// Takes over the parameter groups of `optimizer`; build schedulers on the DistributedOptimizer.
  /// The servers run a torch::optim::SGD, Adam, AdamW, Adagrad or RMSprop, starting from rank 0's
  /// state. Returns once every rank has arrived, with rank 0's weights and buffers in force, or a
  /// checkpoint's. `model` must outlive it.
  DistributedOptimizer(const torch::nn::Module& model, torch::optim::Optimizer&& optimizer,
                       const Options& options = {});
  DistributedOptimizer(ModelTensors model, torch::optim::Optimizer&& optimizer,
                       const Options& options = {});
  /// Given as its own type, an optimizer may be of any class, and is then moved here to run on the
  /// workers. Checkpoints have what its save() writes.
  template <typename Any>
  requires std::derived_from<Any, torch::optim::Optimizer> && std::move_constructible<Any>
  DistributedOptimizer(const torch::nn::Module& model, Any&& optimizer, const Options& options = {})
      : DistributedOptimizer(tensors_of(model), std::forward<Any>(optimizer), options) {}
  template <typename Any>
  requires std::derived_from<Any, torch::optim::Optimizer> && std::move_constructible<Any>
  DistributedOptimizer(ModelTensors model, Any&& optimizer, const Options& options = {})
      : DistributedOptimizer(std::move(model), optimizer, options,
                             typeid(optimizer) == typeid(Any) ? &move_to_heap<Any> : nullptr) {}
  /// Without close() this is a failure of the job, which the other ranks hear of.
  ~DistributedOptimizer() override;

  /// Steps with the gradients averaged over all ranks, and returns with the new weights in the
  /// model. If the servers step, each gradient stays this rank's own.
  at::Tensor step(LossClosure closure = nullptr) override;
  /// For a loss that is a sum over `samples` items: divides by the total over all ranks.
  void step(int64_t samples);

  void zero_grad(bool set_to_none = true);

  /// Makes the next step clip the averaged gradient. Its norm is job().grad_norm() afterwards.
  void clip_grad_norm_(double max_norm);

  /// Writes the averaged gradients into grad(), as DDP's backward does. The next step applies them
  /// as the program then leaves them, so any tool for gradients works, for one more round trip.
  void average_gradients(std::optional<int64_t> samples = std::nullopt);

  /// While the result lives, backward sends nothing. This saves traffic when accumulating, and
  /// changes no result.
  [[nodiscard]] std::shared_ptr<void> no_sync();

  using TableIds = std::vector<std::pair<const Table*, at::Tensor>>;
  /// Brings these ids' rows of these tables in one round trip, for use until the next step.
  void fetch_rows(const TableIds& ids);
  /// Has the next step bring these rows, as it leaves them. Give it the next batch's ids.
  void prefetch_rows(const TableIds& ids);

  /// A stock optimizer over the same parameters, with the servers' state in float32 on the CPU.
  /// If the workers step, it has a copy of this rank's. One rank alone may call this, or save().
  /// It and load_state_dict() are only for the classes that the servers have.
  std::unique_ptr<torch::optim::Optimizer> state_dict() const;
  /// Takes the settings of `stock`, and makes rank 0's state the servers'.
  void load_state_dict(const torch::optim::Optimizer& stock);
  /// For torch::save() and torch::load(), in the stock optimizer's format.
  void save(torch::serialize::OutputArchive& archive) const override;
  void load(torch::serialize::InputArchive& archive) override;

  /// The moving average that Options::ema_decay asks for: a copy of every parameter and buffer, by
  /// name. One rank alone may call it.
  NamedTensors ema_state_dict() const;

  /// Returns once the final weights are durable and in the model. In a fixed job it joins.
  void close();

  Job& job();

 private:
  friend class GradScaler;
  void unscale(double loss_scale);

  using Mover = std::unique_ptr<torch::optim::Optimizer> (*)(torch::optim::Optimizer&);
  template <typename Any>
  static std::unique_ptr<torch::optim::Optimizer> move_to_heap(torch::optim::Optimizer& optimizer) {
    return std::make_unique<Any>(std::move(static_cast<Any&>(optimizer)));
  }
  /// `mover` is null if the optimizer's class is not known.
  DistributedOptimizer(ModelTensors model, torch::optim::Optimizer& optimizer,
                       const Options& options, Mover mover);

  struct Parts;
  std::unique_ptr<Parts> parts_;
};

}  // namespace shardstep
