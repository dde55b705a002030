#include "shardstep/distributed_optimizer.h"

#include <exception>

#include <ATen/ops/zeros.h>
#include <c10/util/Type.h>
#include <torch/csrc/autograd/variable.h>
#include <torch/nn/modules/embedding.h>

#include "worker/core/worker_core.h"
#include "worker/torch/torch_model.h"

namespace shardstep {

struct DistributedOptimizer::Parts {
  Parts(ModelTensors tensors, Optimizer& optimizer, const OptimizerTranslator* its_stock,
        std::unique_ptr<LocalOptimizer> its_local, const Options& options)
      : stock(its_stock),
        local(std::move(its_local)),
        model(std::move(tensors), options.broadcast_buffers, optimizer, stock, local.get()),
        core(options, model.manifest(), local ? OptimizerKind::OnWorkers : stock->kind(), model) {}

  at::Tensor step_here(const Optimizer& master, const LossClosure& closure,
                       std::optional<int64_t> samples) {
    core.begin_local_step();
    at::Tensor loss;
    const bool is_skipped = !closure && !core.prepare_gradients(samples);
    const LossClosure evaluate = [&] {
      const at::AutoGradMode with_gradients(true);
      at::Tensor value = closure();
      core.prepare_gradients(samples);
      return value;
    };
    if (!is_skipped) loss = local->following(master).step(closure ? evaluate : nullptr);
    core.end_local_step(is_skipped);
    return loss;
  }

  void require_stock(const char* call) const {
    if (stock != nullptr) return;
    throw UsageError(std::string(call) +
                     " is for the optimizers that the servers have. For any other, use "
                     "torch::save() and torch::load().");
  }

  /// The parameters of `from` stand for those of `to` in order.
  void copy_state(const Optimizer& from, Optimizer& to) const {
    to.state().clear();
    for (size_t group = 0; group < from.param_groups().size(); ++group) {
      const auto& parameters = from.param_groups()[group].params();
      for (size_t i = 0; i < parameters.size(); ++i) {
        const auto found = from.state().find(parameters[i].unsafeGetTensorImpl());
        if (found == from.state().end()) continue;
        const at::Tensor& target = to.param_groups()[group].params()[i];
        ParameterState state = stock->read(*found->second);
        for (at::Tensor& values : state.arrays) {
          if (values.defined()) values = values.to(target.options(), false, /*copy=*/true);
        }
        to.state()[target.unsafeGetTensorImpl()] = stock->make_state(state);
      }
    }
  }

  /// Uploads the state of `from`, whose parameters stand for those of `own` in order.
  void write_state(const Optimizer& own, const Optimizer& from) {
    const size_t tensors = model.manifest().size();
    OptimizerState state(tensors);
    for (size_t group = 0; group < own.param_groups().size(); ++group) {
      const auto& parameters = from.param_groups()[group].params();
      for (size_t i = 0; i < parameters.size(); ++i) {
        const auto found = from.state().find(parameters[i].unsafeGetTensorImpl());
        if (found == from.state().end()) continue;
        const uint32_t tensor = model.index_of(own.param_groups()[group].params()[i]);
        const ParameterState parameter_state = stock->read(*found->second);
        state.steps[tensor] = parameter_state.step;
        for (size_t array = 0; array < kStateArrays; ++array) {
          const at::Tensor& values = parameter_state.arrays[array];
          if (values.defined()) state.arrays[array][tensor] = model.view(values.cpu(), tensor);
        }
      }
    }
    core.write_state(state);
  }

  /// Null for a class that the servers lack.
  const OptimizerTranslator* stock;
  /// Null if they step.
  std::unique_ptr<LocalOptimizer> local;
  TorchModel model;
  WorkerCore core;
};

ModelTensors tensors_of(const torch::nn::Module& model) {
  ModelTensors tensors{model.named_parameters().pairs(),
                       [&model] { return model.named_buffers().pairs(); }};
  tensors.current_parameters = [&model] { return model.parameters(); };
  const auto add_if_sparse = [&](const std::string& name, const auto* embedding) {
    if (embedding == nullptr || !embedding->options.sparse()) return;
    if (embedding->options.max_norm()) throw unsupported_embedding_option(name, "max_norm");
    tensors.sparse.push_back(embedding->weight);
  };
  const auto look_at = [&](const std::string& name, const torch::nn::Module& module) {
    add_if_sparse(name, dynamic_cast<const torch::nn::EmbeddingImpl*>(&module));
    add_if_sparse(name, dynamic_cast<const torch::nn::EmbeddingBagImpl*>(&module));
    // As with its parameters, a const model does not make its tables const.
    auto* table = const_cast<Table*>(dynamic_cast<const Table*>(&module));
    if (table != nullptr && std::count(tensors.tables.begin(), tensors.tables.end(), table) == 0) {
      tensors.tables.push_back(table);
    }
  };
  const auto add_if_remote = [&](const std::string& name, const torch::nn::Module& module) {
    if (const auto* remote = dynamic_cast<const RemoteModuleImpl*>(&module))
      tensors.remotes.emplace_back(name, remote);
  };
  look_at("the model", model);
  add_if_remote("", model);
  for (const auto& module : model.named_modules("", false)) {
    look_at(module.key(), *module.value());
    add_if_remote(module.key(), *module.value());
  }
  return tensors;
}

DistributedOptimizer::DistributedOptimizer(const torch::nn::Module& model, Optimizer&& optimizer,
                                           const Options& options)
    : DistributedOptimizer(tensors_of(model), std::move(optimizer), options) {}

DistributedOptimizer::DistributedOptimizer(ModelTensors model, Optimizer&& optimizer,
                                           const Options& options)
    : DistributedOptimizer(std::move(model), optimizer, options, nullptr) {}

DistributedOptimizer::DistributedOptimizer(ModelTensors model, Optimizer& optimizer,
                                           const Options& options, Mover mover)
    : Optimizer(std::vector<torch::optim::OptimizerParamGroup>(), optimizer.defaults().clone()) {
  for (const auto& group : optimizer.param_groups()) param_groups_.push_back(group);
  const OptimizerTranslator* stock = OptimizerTranslator::find(optimizer);
  const std::string its_class = c10::demangle(typeid(optimizer).name());
  std::unique_ptr<LocalOptimizer> local;
  if (choose_workers(options, stock != nullptr ? "" : its_class)) {
    if (stock == nullptr && mover == nullptr) {
      throw UsageError("to run on the workers, a " + its_class +
                       " must be movable, and be passed as its own type and not as a base class.");
    }
    auto own = mover != nullptr ? mover(optimizer) : stock->make(optimizer);
    if (mover == nullptr) own->state() = std::move(optimizer.state());
    local = std::make_unique<LocalOptimizer>(std::move(own));
  }
  parts_ = std::make_unique<Parts>(std::move(model), *this, stock, std::move(local), options);
  if (parts_->core.is_new()) parts_->write_state(*this, optimizer);
  optimizer.state().clear();
  parts_->model.hook(parts_->core);
}

DistributedOptimizer::~DistributedOptimizer() {
  if (std::uncaught_exceptions() > 0) parts_->core.abandon("failed with an exception");
}

at::Tensor DistributedOptimizer::step(LossClosure closure) {
  if (parts_->local) return parts_->step_here(*this, closure, std::nullopt);
  at::Tensor loss;
  if (closure) {
    const at::AutoGradMode with_gradients(true);
    loss = closure();
  }
  parts_->core.take_step(std::nullopt);
  return loss;
}

void DistributedOptimizer::step(int64_t samples) {
  if (parts_->local) {
    parts_->step_here(*this, nullptr, samples);
  } else {
    parts_->core.take_step(samples);
  }
}

void DistributedOptimizer::zero_grad(bool set_to_none) {
  parts_->core.forget_gradients(set_to_none);
  Optimizer::zero_grad(set_to_none);
}

void DistributedOptimizer::clip_grad_norm_(double max_norm) { parts_->core.clip(max_norm); }

void DistributedOptimizer::unscale(double loss_scale) { parts_->core.unscale(loss_scale); }

void DistributedOptimizer::average_gradients(std::optional<int64_t> samples) {
  parts_->core.average_gradients(samples);
}

std::shared_ptr<void> DistributedOptimizer::no_sync() {
  const bool was_holding = parts_->core.hold_gradients(true);
  return {&parts_->core, [was_holding](WorkerCore* core) { core->hold_gradients(was_holding); }};
}

void DistributedOptimizer::fetch_rows(const TableIds& ids) {
  parts_->core.fetch_rows(parts_->model.numbered(ids));
}

void DistributedOptimizer::prefetch_rows(const TableIds& ids) {
  parts_->core.prefetch_rows(parts_->model.numbered(ids));
}

std::unique_ptr<torch::optim::Optimizer> DistributedOptimizer::state_dict() const {
  parts_->require_stock("state_dict()");
  auto stock = parts_->stock->make(*this);
  if (parts_->local) {
    parts_->copy_state(parts_->local->following(*this), *stock);
    return stock;
  }
  const TorchModel& model = parts_->model;
  std::map<uint32_t, ParameterState> states;
  const auto steps = parts_->core.read_state([&](uint32_t tensor, size_t array) {
    at::Tensor& values = states[tensor].arrays.at(array);
    values = at::zeros(model.parameter(tensor).sizes(), c10::kFloat);
    return model.view(values, tensor);
  });
  for (auto& [tensor, state] : states) {
    state.step = static_cast<int64_t>(steps[tensor]);
    stock->state()[model.parameter(tensor).unsafeGetTensorImpl()] =
        parts_->stock->make_state(state);
  }
  return stock;
}

void DistributedOptimizer::load_state_dict(const Optimizer& stock) {
  parts_->require_stock("load_state_dict()");
  const auto& groups = stock.param_groups();
  const auto same_size = [](const auto& a, const auto& b) {
    return a.params().size() == b.params().size();
  };
  if (OptimizerTranslator::find(stock) != parts_->stock ||
      !std::equal(groups.begin(), groups.end(), param_groups_.begin(), param_groups_.end(),
                  same_size)) {
    throw UsageError(
        "the state to load is of another optimizer class, or of other parameter groups.");
  }
  if (parts_->local) return parts_->copy_state(stock, parts_->local->following(*this));
  parts_->write_state(*this, stock);
  for (size_t i = 0; i < groups.size(); ++i) {
    param_groups_[i].set_options(groups[i].options().clone());
  }
}

void DistributedOptimizer::save(torch::serialize::OutputArchive& archive) const {
  if (!parts_->local) return state_dict()->save(archive);
  parts_->local->following(*this);
  parts_->local->write(archive);
}

void DistributedOptimizer::load(torch::serialize::InputArchive& archive) {
  if (parts_->local) {
    Optimizer& own = parts_->local->following(*this);
    own.load(archive);
    for (size_t i = 0; i < param_groups_.size(); ++i)
      param_groups_[i].set_options(own.param_groups()[i].options().clone());
    return;
  }
  const auto stock = parts_->stock->make(*this);
  stock->load(archive);
  load_state_dict(*stock);
}

NamedTensors DistributedOptimizer::ema_state_dict() const {
  const TorchModel& model = parts_->model;
  std::map<uint32_t, at::Tensor> averages;
  parts_->core.read_ema([&](uint32_t tensor, size_t /*array*/) {
    averages[tensor] = at::zeros(model.manifest()[tensor].shape, c10::kFloat);
    return model.view(averages[tensor], tensor);
  });
  NamedTensors named;
  const std::vector<at::Tensor> values = model.tensors();
  for (uint32_t i = 0; i < values.size(); ++i) {
    const TensorSpec& spec = model.manifest()[i];
    const at::Tensor value = values[i].detach();
    const at::Tensor average =
        averages.contains(i) ? averages[i].to(value.options()) : value.clone();
    named.emplace_back(spec.name, average);
    for (const std::string& alias : spec.aliases) named.emplace_back(alias, average);
  }
  return named;
}

void DistributedOptimizer::close() {
  parts_->core.close();
  parts_->model.unhook();
}

Job& DistributedOptimizer::job() { return parts_->core; }

}  // namespace shardstep
