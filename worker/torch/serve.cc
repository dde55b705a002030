#include <ATen/Parallel.h>
#include <torch/csrc/autograd/autograd.h>

#include "shardstep/remote_module.h"
#include "worker/core/remote/served_module_adapter.h"
#include "worker/torch/remote_values.h"
#include "worker/torch/torch_model.h"

namespace shardstep {
namespace {

/// Runs the program's own code. What that throws is for the caller.
template <typename Work>
auto reporting(const Work& work) try {
  return work();
} catch (const c10::Error& error) {
  throw RemoteError(error.what_without_backtrace());
} catch (const std::exception& error) {
  throw RemoteError(error.what());
}

class TorchServedModule final : public ServedModuleAdapter {
 public:
  TorchServedModule(const std::string& name, torch::nn::Module& module, RemoteFunction function,
                    torch::optim::Optimizer* optimizer, std::function<void()> after_step)
      : module_(module),
        function_(std::move(function)),
        after_step_(std::move(after_step)),
        parameters_(module.parameters()),
        buffers_(module.buffers()) {
    if (!parameters_.empty()) device_ = parameters_.front().device();
    own_modes_.emplace_back(&module, module.is_training());
    for (const auto& part : module.modules(false))
      own_modes_.emplace_back(part.get(), part->is_training());
    if (optimizer == nullptr) return;
    const OptimizerTranslator& stock = OptimizerTranslator::of(*optimizer);
    optimizer_ = stock.kind();
    for (const auto& [parameter, state] : optimizer->state()) {
      if (optimizer_ == OptimizerKind::SGD || stock.read(*state).step > 0)
        throw optimizer_has_state(name);
    }
    model_.emplace(tensors_of(module), true, *optimizer, &stock);
  }

  std::optional<Training> training() override {
    if (!model_) return std::nullopt;
    return Training{*model_, model_->manifest(), optimizer_};
  }

  void advance_schedule() override {
    if (after_step_) reporting(after_step_);
  }

  // A module keeps its buffers in members of its own, so only their data can be exchanged.
  void switch_caller(std::optional<uint64_t> from, uint64_t to) override {
    if (!aside_.contains(to)) aside_[to] = {Tensors(parameters_.size()), copy_buffers()};
    CallerState state = std::move(aside_.extract(to).mapped());
    for (size_t i = 0; i < parameters_.size(); ++i)
      std::swap(parameters_[i].mutable_grad(), state.gradients[i]);
    for (size_t i = 0; i < buffers_.size(); ++i) {
      if (buffers_[i].defined())
        buffers_[i].set_data(std::exchange(state.buffers[i], buffers_[i].variable_data()));
    }
    if (from) aside_[*from] = std::move(state);
  }

  void forget_caller(uint64_t caller) override { aside_.erase(caller); }

  void share_buffers() override {
    for (auto& [caller, state] : aside_) state.buffers = copy_buffers();
  }

  std::pair<Value, Graph> forward(Value arguments, bool training, bool with_graph) override {
    return reporting([&]() -> std::pair<Value, Graph> {
      for (const auto& [part, own_mode] : own_modes_) {  // Parents come first.
        if (part->is_training() != (training && own_mode)) part->train(training && own_mode);
      }
      const auto graph = std::make_shared<Kept>();
      const at::AutoGradMode mode(with_graph);
      const c10::IValue both = build_value(arguments, device_, [&](const Tensors& inputs) {
        graph->input_gradients->resize(inputs.size());
        return bridge({anchor_}, inputs,
                      [this, place = graph->input_gradients](const Tensors& arrived) {
                        if (place != wanted_) throw graph_spans_calls();
                        *place = arrived;
                        return Tensors(1);
                      });
      });
      const auto& parts = both.toTupleRef().elements();
      if (!parts.at(1).toGenericDict().empty())
        throw UsageError("it is served from C++, and takes no keyword arguments.");
      Tensors outputs;
      Value result = flatten_value(function_(parts.at(0).toTupleRef().elements().vec()), outputs);
      graph->outputs = requiring_grad(std::move(outputs));
      return {std::move(result), graph};
    });
  }

  Value backward(const Graph& graph, Value gradients, bool keep_graph, bool accumulate) override {
    return reporting([&] {
      const Kept& kept = *static_cast<Kept*>(graph.get());
      wanted_ = kept.input_gradients;
      const Tensors arrived = build_gradients(gradients);
      Tensors outputs;
      Tensors used;
      for (size_t i = 0; i < kept.outputs.size(); ++i) {
        if (!arrived.at(i).defined()) continue;
        outputs.push_back(kept.outputs[i]);
        used.push_back(arrived[i].to(kept.outputs[i].device()));
      }
      if (!outputs.empty())
        torch::autograd::backward(outputs, used, keep_graph, false,
                                  accumulate ? Tensors() : Tensors{anchor_});
      Tensors& result = *kept.input_gradients;
      return flatten_gradients(std::exchange(result, Tensors(result.size())));
    });
  }

  Value gradients() override {
    c10::Dict<std::string, at::Tensor> named;
    for (const auto& entry : module_.named_parameters()) named.insert(entry.key(), entry->grad());
    Tensors unused;
    return flatten_value(named, unused);
  }

  void zero_gradients(bool set_to_none) override { module_.zero_grad(set_to_none); }

 private:
  struct Kept {
    Tensors outputs;
    /// A backward pass fills it in.
    std::shared_ptr<Tensors> input_gradients = std::make_shared<Tensors>();
  };
  /// One caller's.
  struct CallerState {
    Tensors gradients;
    Tensors buffers;
  };

  Tensors copy_buffers() const {
    Tensors copies;
    for (const at::Tensor& buffer : buffers_)
      copies.push_back(buffer.defined() ? buffer.clone() : buffer);
    return copies;
  }

  torch::nn::Module& module_;
  const RemoteFunction function_;
  const std::function<void()> after_step_;
  const Tensors parameters_;
  const Tensors buffers_;
  const at::Tensor anchor_ = make_anchor();
  std::optional<c10::Device> device_;
  std::vector<std::pair<torch::nn::Module*, bool>> own_modes_;
  OptimizerKind optimizer_ = OptimizerKind::SGD;
  std::optional<TorchModel> model_;
  std::map<uint64_t, CallerState> aside_;
  /// The input gradients of the backward pass that is under way.
  std::shared_ptr<Tensors> wanted_;
};

}  // namespace

void serve(const std::string& name, const RemoteFunction& function, const ServeOptions& options) {
  torch::nn::Module nothing;
  serve(name, nothing, function, nullptr, options);
}

void serve(const std::string& name, torch::nn::Module& module, const RemoteFunction& forward,
           torch::optim::Optimizer* optimizer, const ServeOptions& options) {
  // A new thread ignores set_num_threads() until it is asked, which changes its first bits.
  at::internal::lazy_init_num_threads();
  TorchServedModule hosted(name, module, forward, optimizer, options.after_step);
  serve(name, hosted, options.connection, options.callers, options.max_graphs);
}

}  // namespace shardstep
