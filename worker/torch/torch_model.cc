#include "worker/torch/torch_model.h"

#include <dlfcn.h>

#include <cmath>

#include <ATen/Context.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/from_blob.h>
#include <fmt/format.h>
#include <torch/csrc/autograd/engine.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/variable.h>

#include "common/base/text.h"
#include "worker/core/model/job_checks.h"
#include "worker/torch/dtypes.h"

namespace shardstep {
namespace {

/// This thread's cudaStream_t on a device. It comes through LibTorch's stable C interface, since
/// the C++ one needs CUDA's headers before 2.11. Only a LibTorch with CUDA has the function.
void* current_cuda_stream(int64_t device) {
  static auto* const get = reinterpret_cast<int32_t (*)(int32_t, void**)>(
      dlsym(RTLD_DEFAULT, "aoti_torch_get_current_cuda_stream"));
  void* stream = nullptr;
  if (get == nullptr || get(static_cast<int32_t>(device), &stream) != 0) {
    throw UnavailableError(fmt::format(
        "LibTorch does not tell the stream of cuda:{}. Link the program with libtorch_cuda.",
        device));
  }
  return stream;
}

/// Runs after autograd has added to a gradient. DDP uses the same place: a tensor's own hook runs
/// too early, and its one post-accumulation slot belongs to the user.
class AfterAccumulation final : public torch::autograd::FunctionPostHook {
 public:
  explicit AfterAccumulation(std::function<void()> call) : call_(std::move(call)) {}

  torch::autograd::variable_list operator()(const torch::autograd::variable_list& outputs,
                                            const torch::autograd::variable_list&) override {
    call_();
    return outputs;
  }

 private:
  std::function<void()> call_;
};

DType checked_dtype(const at::Tensor& tensor, const std::string& name) {
  const auto dtype = to_dtype(tensor.scalar_type());
  if (!dtype) throw unsupported_dtype(name, c10::toString(tensor.scalar_type()));
  if (tensor.layout() != c10::kStrided) throw unsupported_sparse(name);
  if (!tensor.is_cpu() && !tensor.is_cuda()) throw unsupported_device(name, tensor.device().str());
  return *dtype;
}

std::shared_ptr<void> owner_of(const at::Tensor& tensor) {
  return {std::make_shared<c10::Storage>(tensor.storage()),
          tensor.storage().unsafeGetStorageImpl()};
}

}  // namespace

TensorView plain_view(const at::Tensor& of) {
  return {.owner = owner_of(of),
          .data = of.data_ptr(),
          .dtype = checked_dtype(of, "rows"),
          .elements = static_cast<uint64_t>(of.numel())};
}

TorchModel::TorchModel(ModelTensors tensors, bool with_buffers, torch::optim::Optimizer& optimizer,
                       const OptimizerTranslator* stock, LocalOptimizer* local)
    : optimizer_(optimizer),
      stock_(stock),
      local_(local),
      list_parameters_(std::move(tensors.current_parameters)) {
  for (const auto& [name, tensor] : tensors.parameters) {
    if (add(name, tensor, tensor.requires_grad() ? TensorKind::Parameter : TensorKind::Frozen)) {
      parameters_.push_back(tensor);
      if (local_ != nullptr) local_->name_parameter(tensor, name);
    }
  }
  unhooks_.resize(parameters_.size());
  for (const auto& group : optimizer.param_groups()) {
    for (const at::Tensor& parameter : group.params()) {
      const auto is_it = [&](const at::Tensor& other) { return other.is_same(parameter); };
      if (parameter.requires_grad() &&
          std::any_of(tensors.sparse.begin(), tensors.sparse.end(), is_it)) {
        manifest_[index_of(parameter)].kind = TensorKind::Sparse;
      }
    }
  }
  if (with_buffers && tensors.buffers) {
    list_buffers_ = std::move(tensors.buffers);
    for (const auto& [name, tensor] : list_buffers_()) {
      is_first_name_.push_back(add(name, tensor, TensorKind::Buffer));
    }
  }
  for (const auto& [name, remote] : tensors.remotes)
    remotes_.push_back({name.empty() ? name : name + ".", remote->caller_});
  tables_ = std::move(tensors.tables);
  for (const Table* table : tables_) {
    if (*table->core_ != nullptr) throw table_in_use(table->name_);
    const TableOptions& options = table->options;
    manifest_.push_back(describe_table(table->name_, table->dim_, options.optimizer, options.seed,
                                       options.init_std));
  }
}

WantedRows TorchModel::numbered(const DistributedOptimizer::TableIds& ids) const {
  WantedRows wanted;
  for (const auto& [table, of_table] : ids) {
    if (std::find(tables_.begin(), tables_.end(), table) == tables_.end()) {
      throw UsageError("rows were asked of a table that is not in this optimizer's model.");
    }
    const at::Tensor flat = table->on_host(of_table);
    std::copy_n(flat.data_ptr<int64_t>(), flat.numel(), std::back_inserter(wanted[table->index_]));
  }
  return wanted;
}

bool TorchModel::add(const std::string& name, const at::Tensor& tensor, TensorKind kind) {
  const auto [entry, is_new] = indices_.try_emplace(tensor.unsafeGetTensorImpl(), manifest_.size());
  if (is_new) {
    manifest_.push_back({.name = name,
                         .shape = tensor.sizes().vec(),
                         .dtype = checked_dtype(tensor, name),
                         .kind = kind});
  } else {
    manifest_[entry->second].aliases.push_back(name);
  }
  return is_new;
}

uint32_t TorchModel::index_of(const at::Tensor& parameter) const {
  const auto found = indices_.find(parameter.unsafeGetTensorImpl());
  if (found == indices_.end() || found->second >= parameters_.size()) {
    throw UsageError("the optimizer has a parameter of shape " + format_shape(parameter.sizes()) +
                     " that the model does not. Pass a module that holds every parameter.");
  }
  return found->second;
}

TensorView TorchModel::view(const at::Tensor& of, size_t tensor) const {
  if (!of.defined()) return {};
  const DType dtype = checked_dtype(of, manifest_[tensor].name);
  TensorView view{.owner = owner_of(of),
                  .data = of.data_ptr(),
                  .dtype = dtype,
                  .elements = static_cast<uint64_t>(of.numel()),
                  .version = of.is_inference() ? 0 : of._version()};
  if (!of.is_contiguous()) {
    view.shape = of.sizes().vec();
    view.strides = of.strides().vec();
  }
  if (of.is_cuda()) {
    // In a hook this is the stream on which autograd made the gradient.
    view.device = static_cast<uint8_t>(of.get_device());
    view.stream = current_cuda_stream(of.get_device());
  }
  return view;
}

std::vector<at::Tensor> TorchModel::tensors() const {
  std::vector<at::Tensor> all = parameters_;
  if (!list_buffers_) return all;
  const NamedTensors buffers = list_buffers_();
  if (buffers.size() != is_first_name_.size()) throw buffers_changed();
  for (size_t i = 0; i < buffers.size(); ++i) {
    if (is_first_name_[i]) all.push_back(buffers[i].second);
  }
  return all;
}

std::vector<TensorView> TorchModel::values() {
  std::vector<TensorView> views;
  views.reserve(manifest_.size());
  for (const at::Tensor& tensor : tensors()) views.push_back(view(tensor, views.size()));
  return views;
}

std::vector<TensorView> TorchModel::gradients() {
  std::vector<TensorView> views(manifest_.size());
  if (local_ != nullptr) {
    for (size_t i = 0; i < parameters_.size(); ++i) views[i] = view(parameters_[i].grad(), i);
    return views;
  }
  for (const auto& group : optimizer_.param_groups()) {
    for (const at::Tensor& parameter : group.params()) {
      const uint32_t tensor = index_of(parameter);
      if (!is_sparse(tensor)) views[tensor] = view(parameter.grad(), tensor);
    }
  }
  return views;
}

Hyperparameters TorchModel::settings_of(const torch::optim::OptimizerOptions& options) const try {
  return stock_ != nullptr ? stock_->settings(options) : Hyperparameters{.lr = options.get_lr()};
} catch (const c10::Error&) {
  return {};  // Options need not have a rate.
}

ParameterGroups TorchModel::groups() {
  ParameterGroups groups{.of_tensor = std::vector<int32_t>(manifest_.size(), -1)};
  for (const auto& group : optimizer_.param_groups()) {
    for (const at::Tensor& parameter : group.params()) {
      const uint32_t tensor = index_of(parameter);
      if (groups.of_tensor[tensor] >= 0) throw listed_twice(manifest_[tensor].name);
      groups.of_tensor[tensor] = static_cast<int32_t>(groups.settings.size());
      if (core_ != nullptr && !unhooks_[tensor] && parameter.requires_grad()) {
        hook_parameter(tensor);
      }
    }
    groups.settings.push_back(settings_of(group.options()));
  }
  for (size_t table = 0; table < tables_.size(); ++table) {
    const TableOptions& options = tables_[table]->options;
    groups.of_tensor[index_of_table(table)] = static_cast<int32_t>(groups.settings.size());
    groups.settings.push_back({.lr = options.lr,
                               .beta1 = options.beta1,
                               .beta2 = options.beta2,
                               .eps = options.eps,
                               .lr_decay = options.lr_decay,
                               .initial_accumulator_value = options.initial_accumulator_value});
  }
  for (uint32_t i = 0; i < parameters_.size(); ++i) {
    if (groups.of_tensor[i] < 0 && parameters_[i].grad().defined()) groups.strays.push_back(i);
  }
  return groups;
}

std::optional<std::string> TorchModel::replaced_parameter() {
  if (!list_parameters_) return std::nullopt;
  std::vector<bool> is_there(manifest_.size());
  bool has_new_one = false;
  for (const at::Tensor& parameter : list_parameters_()) {
    const auto found = indices_.find(parameter.unsafeGetTensorImpl());
    has_new_one = has_new_one || found == indices_.end();
    if (found != indices_.end()) is_there[found->second] = true;
  }
  if (!has_new_one) return std::nullopt;  // A layer that was only removed is merely unused.
  for (const auto& group : optimizer_.param_groups()) {
    for (const at::Tensor& parameter : group.params()) {
      if (const uint32_t i = index_of(parameter); !is_there[i]) return manifest_[i].name;
    }
  }
  return std::nullopt;
}

void TorchModel::set_group(size_t group, const Hyperparameters& settings) {
  auto& groups = optimizer_.param_groups();
  if (group < groups.size()) {
    torch::optim::OptimizerOptions& own = groups[group].options();
    return stock_ != nullptr ? stock_->apply(settings, own) : own.set_lr(settings.lr);
  }
  TableOptions& options = tables_.at(group - groups.size())->options;
  std::tie(options.lr, options.eps, options.beta1, options.beta2, options.lr_decay) =
      std::tie(settings.lr, settings.eps, settings.beta1, settings.beta2, settings.lr_decay);
}

void TorchModel::hook(WorkerCore& core) {
  core_ = &core;
  for (size_t table = 0; table < tables_.size(); ++table) {
    *bindings_.emplace_back(tables_[table]->core_) = &core;
    tables_[table]->index_ = index_of_table(table);
  }
  // Frozen ones too, so that the first backward after they thaw is averaged.
  for (uint32_t i = 0; local_ != nullptr && i < parameters_.size(); ++i) {
    if (!parameters_[i].is_floating_point()) continue;
    const bool was_trained = parameters_[i].requires_grad();
    parameters_[i].set_requires_grad(true);
    hook_parameter(i);
    parameters_[i].set_requires_grad(was_trained);
  }
  groups();
}

// Inside a reentrant backward this averages early, and again later, with the same result.
void TorchModel::watch_backward() {
  const int task = torch::autograd::get_current_graph_task_id();
  if (watched_task_.exchange(task) == task) return;
  auto& engine = torch::autograd::Engine::get_default_engine();
  engine.queue_callback([&engine, core = core_] {
    core->send_gradients();
    engine.queue_callback([core] { core->receive_gradients(); });
  });
}

void TorchModel::hook_parameter(uint32_t tensor) {
  const at::Tensor& parameter = parameters_[tensor];
  const auto gradient = [this, tensor] { return view(parameters_[tensor].grad(), tensor); };
  const unsigned before = parameter.register_hook([=, this](const at::Tensor&) {
    if (!is_sparse(tensor)) core_->before_gradient(tensor, gradient());
  });
  // The parameter holds its accumulator only weakly, so the remover keeps it alive.
  const auto accumulator = torch::autograd::impl::grad_accumulator(parameter);
  const uintptr_t after = accumulator->add_post_hook(std::make_unique<AfterAccumulation>([=, this] {
    if (local_ != nullptr) watch_backward();
    if (!is_sparse(tensor)) return core_->on_gradient(tensor, gradient());
    const at::Tensor& sparse = parameters_[tensor].grad();
    if (sparse.defined()) core_->on_sparse_gradient(tensor, sparse._version());
  }));
  unhooks_[tensor] = [=] {
    parameter.remove_hook(before);
    accumulator->del_post_hook(after);
  };
}

void TorchModel::unhook() {
  for (auto& unhook : unhooks_) {
    if (unhook) std::exchange(unhook, nullptr)();
  }
  for (const auto& binding : std::exchange(bindings_, {})) *binding = nullptr;
  core_ = nullptr;
}

TensorView TorchModel::create_gradient(uint32_t tensor) {
  const at::NoGradGuard no_grad;
  return view(parameter(tensor).mutable_grad() = at::empty_like(parameter(tensor)), tensor);
}

void TorchModel::scale_gradients(double factor) {
  const at::NoGradGuard no_grad;
  for (const auto& group : optimizer_.param_groups()) {
    for (const at::Tensor& parameter : group.params()) {
      if (parameter.grad().defined()) parameter.grad().mul_(factor);
    }
  }
}

void TorchModel::mark_written(std::span<const uint32_t> tensors) {
  for (const uint32_t tensor : tensors) torch::autograd::impl::bump_version(parameters_[tensor]);
}

double TorchModel::gradient_norm() {
  const at::NoGradGuard no_grad;
  at::Tensor squares;
  for (const auto& group : optimizer_.param_groups()) {
    for (const at::Tensor& parameter : group.params()) {
      if (!parameter.grad().defined()) continue;
      const at::Tensor square = parameter.grad().norm(2, c10::kFloat).to(c10::kDouble).square();
      squares = squares.defined() ? squares.add(square) : square;
    }
  }
  return squares.defined() ? std::sqrt(squares.item<double>()) : 0;
}

std::vector<StateTensor> TorchModel::optimizer_state() {
  local_->following(optimizer_);
  std::vector<StateTensor> state;
  for (const auto& [name, values] : local_->save()) {
    state.push_back({{.name = name,
                      .shape = values.sizes().vec(),
                      .dtype = checked_dtype(values, name),
                      .kind = TensorKind::State,
                      .transient = name == LocalOptimizer::kStructure},
                     plain_view(values)});
  }
  return state;
}

void TorchModel::load_optimizer_state(std::span<const TensorSpec> tensors, const FillState& fill) {
  std::map<std::string, at::Tensor> state;
  for (size_t i = 0; i < tensors.size(); ++i)
    fill(i, plain_view(state[tensors[i].name] =
                           at::empty(tensors[i].shape, to_scalar_type(tensors[i].dtype))));
  local_->following(optimizer_);
  local_->load(state);
}

RowGradient TorchModel::sparse_gradient(uint32_t tensor) {
  const at::Tensor& gradient = parameter(tensor).grad();
  if (!gradient.defined()) return {};
  if (!gradient.is_sparse()) throw dense_gradient(manifest_[tensor].name);
  return {plain_view(gradient._indices()[0].cpu().contiguous()),
          plain_view(gradient._values().to(c10::kCPU, c10::kFloat).contiguous()),
          gradient._version()};
}

void TorchModel::write_rows(const RowBlock& rows) {
  const at::Tensor weight = parameter(rows.tensor()).variable_data();
  const auto count = static_cast<int64_t>(rows.size());
  const at::Tensor ids = at::from_blob(rows.payload().data(), {count}, c10::kLong);
  const at::Tensor values =
      at::from_blob(rows.values().data(), {count, weight.size(1)}, c10::kFloat);
  weight.index_copy_(0, ids.to(weight.device()), values.to(weight));
}

void TorchModel::begin_slot(uint64_t seed) {
  optimizer_.zero_grad();
  at::manual_seed(seed);
}

}  // namespace shardstep
