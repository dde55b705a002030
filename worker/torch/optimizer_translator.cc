#include "worker/torch/optimizer_translator.h"

#include <typeinfo>

#include <c10/util/Type.h>
#include <torch/optim.h>

#include "shardstep/error.h"

namespace shardstep {
namespace {

namespace optim = torch::optim;

Hyperparameters settings_of(const optim::SGDOptions& options) {
  return {.lr = options.lr(),
          .weight_decay = options.weight_decay(),
          .momentum = options.momentum(),
          .dampening = options.dampening(),
          .nesterov = options.nesterov()};
}

template <typename AdamOrAdamWOptions>
Hyperparameters settings_of(const AdamOrAdamWOptions& options) {
  return {.lr = options.lr(),
          .weight_decay = options.weight_decay(),
          .beta1 = std::get<0>(options.betas()),
          .beta2 = std::get<1>(options.betas()),
          .eps = options.eps(),
          .amsgrad = options.amsgrad(),
          .decoupled_weight_decay = std::is_same_v<AdamOrAdamWOptions, optim::AdamWOptions>};
}

Hyperparameters settings_of(const optim::AdagradOptions& options) {
  return {.lr = options.lr(),
          .weight_decay = options.weight_decay(),
          .eps = options.eps(),
          .lr_decay = options.lr_decay(),
          .initial_accumulator_value = options.initial_accumulator_value()};
}

Hyperparameters settings_of(const optim::RMSpropOptions& options) {
  return {.lr = options.lr(),
          .weight_decay = options.weight_decay(),
          .momentum = options.momentum(),
          .eps = options.eps(),
          .alpha = options.alpha(),
          .centered = options.centered()};
}

/// Pointers to the state's arrays, const if it is.
template <typename State>
auto arrays_of(State& state) {
  if constexpr (requires { state.exp_avg(); }) {
    return std::array{&state.exp_avg(), &state.exp_avg_sq(), &state.max_exp_avg_sq()};
  } else if constexpr (requires { state.square_avg(); }) {
    return std::array{&state.square_avg(), &state.momentum_buffer(), &state.grad_avg()};
  } else if constexpr (requires { state.sum(); }) {
    return std::array{&state.sum()};
  } else {
    return std::array{&state.momentum_buffer()};
  }
}

template <OptimizerKind kKind, typename Stock, typename Options, typename State>
class TypedTranslator final : public OptimizerTranslator {
 public:
  static const OptimizerTranslator* if_it_is(const optim::Optimizer& optimizer) {
    static const TypedTranslator translator;
    return typeid(optimizer) == typeid(Stock) ? &translator : nullptr;
  }

  OptimizerKind kind() const override { return kKind; }

  Hyperparameters settings(const optim::OptimizerOptions& options) const override {
    return settings_of(dynamic_cast<const Options&>(options));
  }

  void apply(const Hyperparameters& settings, optim::OptimizerOptions& any_options) const override {
    auto& options = dynamic_cast<Options&>(any_options);
    options.lr(settings.lr).weight_decay(settings.weight_decay);
    if constexpr (kKind == OptimizerKind::SGD) {
      options.momentum(settings.momentum).dampening(settings.dampening).nesterov(settings.nesterov);
    } else if constexpr (kKind == OptimizerKind::Adagrad) {
      options.eps(settings.eps).lr_decay(settings.lr_decay);
    } else if constexpr (kKind == OptimizerKind::RMSprop) {
      options.eps(settings.eps)
          .momentum(settings.momentum)
          .alpha(settings.alpha)
          .centered(settings.centered);
    } else {
      options.eps(settings.eps).betas({settings.beta1, settings.beta2}).amsgrad(settings.amsgrad);
    }
  }

  ParameterState read(const optim::OptimizerParamState& any_state) const override {
    const auto& state = dynamic_cast<const State&>(any_state);
    ParameterState result;
    if constexpr (kKind != OptimizerKind::SGD) result.step = state.step();
    size_t i = 0;
    for (const at::Tensor* array : arrays_of(state)) result.arrays.at(i++) = *array;
    return result;
  }

  std::unique_ptr<optim::OptimizerParamState> make_state(
      const ParameterState& from) const override {
    auto state = std::make_unique<State>();
    if constexpr (kKind != OptimizerKind::SGD) state->step(from.step);
    size_t i = 0;
    for (at::Tensor* array : arrays_of(*state)) *array = from.arrays.at(i++);
    return state;
  }

  std::unique_ptr<optim::Optimizer> make(const optim::Optimizer& like) const override {
    auto stock = std::make_unique<Stock>(std::vector<optim::OptimizerParamGroup>(),
                                         dynamic_cast<const Options&>(like.defaults()));
    // Not through the constructor, which would merge the defaults into each group's options.
    for (const auto& group : like.param_groups()) stock->param_groups().push_back(group);
    return stock;
  }
};

using Sgd =
    TypedTranslator<OptimizerKind::SGD, optim::SGD, optim::SGDOptions, optim::SGDParamState>;
using Adam =
    TypedTranslator<OptimizerKind::Adam, optim::Adam, optim::AdamOptions, optim::AdamParamState>;
using AdamW = TypedTranslator<OptimizerKind::AdamW, optim::AdamW, optim::AdamWOptions,
                              optim::AdamWParamState>;
using Adagrad = TypedTranslator<OptimizerKind::Adagrad, optim::Adagrad, optim::AdagradOptions,
                                optim::AdagradParamState>;
using RmsProp = TypedTranslator<OptimizerKind::RMSprop, optim::RMSprop, optim::RMSpropOptions,
                                optim::RMSpropParamState>;

}  // namespace

const OptimizerTranslator* OptimizerTranslator::find(const optim::Optimizer& optimizer) {
  for (const OptimizerTranslator* match :
       {Sgd::if_it_is(optimizer), Adam::if_it_is(optimizer), AdamW::if_it_is(optimizer),
        Adagrad::if_it_is(optimizer), RmsProp::if_it_is(optimizer)}) {
    if (match != nullptr) return match;
  }
  return nullptr;
}

const OptimizerTranslator& OptimizerTranslator::of(const optim::Optimizer& optimizer) {
  if (const OptimizerTranslator* match = find(optimizer)) return *match;
  throw UsageError("the servers cannot run " + c10::demangle(typeid(optimizer).name()) +
                   ". Use torch::optim::SGD, Adam, AdamW, Adagrad or RMSprop, and not a subclass.");
}

}  // namespace shardstep
