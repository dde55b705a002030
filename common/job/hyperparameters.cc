#include "common/job/hyperparameters.h"

#include <cmath>
#include <type_traits>

#include <fmt/format.h>

#include "common/base/text.h"
#include "shardstep/error.h"

namespace shardstep {
namespace {

template <typename Visit>
void for_each_field(Visit visit) {
  visit("lr", &Hyperparameters::lr);
  visit("weight_decay", &Hyperparameters::weight_decay);
  visit("momentum", &Hyperparameters::momentum);
  visit("dampening", &Hyperparameters::dampening);
  visit("beta1", &Hyperparameters::beta1);
  visit("beta2", &Hyperparameters::beta2);
  visit("eps", &Hyperparameters::eps);
  visit("alpha", &Hyperparameters::alpha);
  visit("lr_decay", &Hyperparameters::lr_decay);
  visit("initial_accumulator_value", &Hyperparameters::initial_accumulator_value);
  visit("nesterov", &Hyperparameters::nesterov);
  visit("amsgrad", &Hyperparameters::amsgrad);
  visit("centered", &Hyperparameters::centered);
  visit("maximize", &Hyperparameters::maximize);
  visit("decoupled_weight_decay", &Hyperparameters::decoupled_weight_decay);
}

}  // namespace

std::array<std::string_view, kStateArrays> state_array_names(OptimizerKind optimizer) {
  switch (optimizer) {
    case OptimizerKind::SGD:
      return {"momentum_buffer"};
    case OptimizerKind::Adam:
    case OptimizerKind::AdamW:
      return {"exp_avg", "exp_avg_sq", "max_exp_avg_sq"};
    case OptimizerKind::Adagrad:
      return {"sum"};
    case OptimizerKind::RMSprop:
      return {"square_avg", "momentum_buffer", "grad_avg"};
    case OptimizerKind::SparseAdam:
      return {"exp_avg", "exp_avg_sq"};
    case OptimizerKind::RowwiseAdagrad:
      return {"sum"};
    case OptimizerKind::OnWorkers:
    case OptimizerKind::None:
      break;
  }
  return {};
}

uint8_t state_arrays_used(OptimizerKind optimizer, const Hyperparameters& settings) {
  switch (optimizer) {
    case OptimizerKind::SGD:
      return settings.momentum != 0 ? 0b001 : 0;
    case OptimizerKind::Adam:
    case OptimizerKind::AdamW:
      return settings.amsgrad ? 0b111 : 0b011;
    case OptimizerKind::SparseAdam:
      return 0b011;
    case OptimizerKind::Adagrad:
    case OptimizerKind::RowwiseAdagrad:
      return 0b001;
    case OptimizerKind::RMSprop:
      return 0b001U | (settings.momentum > 0 ? 0b010U : 0) | (settings.centered ? 0b100U : 0);
    case OptimizerKind::OnWorkers:
    case OptimizerKind::None:
      break;
  }
  return 0;
}

bool set_hyperparameter(Hyperparameters& settings, std::string_view name, double value) {
  bool found = false;
  for_each_field([&]<typename T>(std::string_view field, T Hyperparameters::*member) {
    if (field != name) return;
    settings.*member = static_cast<T>(value);
    found = true;
  });
  return found;
}

std::vector<std::pair<std::string_view, double>> fields_of(const Hyperparameters& settings) {
  std::vector<std::pair<std::string_view, double>> fields;
  for_each_field([&](std::string_view field, auto member) {
    fields.emplace_back(field, static_cast<double>(settings.*member));
  });
  return fields;
}

void validate(const Hyperparameters& settings) {
  for_each_field([&](std::string_view field, auto member) {
    const auto value = static_cast<double>(settings.*member);
    if (!std::isfinite(static_cast<float>(value))) {
      throw UsageError(fmt::format("{} is {}, and it must be a finite float32.", field, value));
    }
    if (field.starts_with("beta") && (value < 0 || value >= 1)) {
      throw UsageError(fmt::format("{} is {}, and it must be in [0, 1).", field, value));
    }
  });
}

std::optional<std::string_view> unsupported_for_rows(const Hyperparameters& settings) {
  if (settings.weight_decay != 0) return "weight_decay";
  if (settings.momentum != 0) return "momentum";
  if (settings.nesterov) return "nesterov";
  if (settings.amsgrad) return "amsgrad";
  if (settings.centered) return "centered";
  return std::nullopt;
}

void validate_for(const TensorSpec& tensor, const Hyperparameters& settings) {
  if (!has_rows(tensor)) return;
  for (const auto& [field, value] : fields_of(settings)) {
    if (value >= 0) continue;
    throw UsageError(
        fmt::format("{} of {} is {}, and it must be 0 or more.", field, quote(tensor.name), value));
  }
  const auto setting = unsupported_for_rows(settings);
  if (!setting) return;
  throw UsageError(fmt::format(
      "{} is updated only in the rows that a batch touches, which cannot honour {}. Put it in a "
      "parameter group without that, or use sparse=False.",
      quote(tensor.name), *setting));
}

std::optional<FieldDifference> first_difference(const Hyperparameters& a,
                                                const Hyperparameters& b) {
  std::optional<FieldDifference> difference;
  for_each_field([&](std::string_view field, auto member) {
    if (!difference && a.*member != b.*member) {
      difference = {field, fmt::to_string(a.*member), fmt::to_string(b.*member)};
    }
  });
  return difference;
}

}  // namespace shardstep
