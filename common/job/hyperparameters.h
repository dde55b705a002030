#pragma once

#include <array>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "common/job/manifest.h"

namespace shardstep {

using Hyperparameters = wire::HyperparametersT;
using StateIndex = wire::StateIndexT;
using NamedState = wire::NamedStateT;
using Progress = wire::ProgressT;

/// No optimizer keeps more arrays than this for a tensor.
constexpr size_t kStateArrays = 3;
/// The moving average is stored, indexed and fetched as one more. A tensor that lacks it has never
/// changed, or is a buffer that is not float32, and is its own average.
constexpr size_t kEmaArray = kStateArrays;
constexpr size_t kStoredArrays = kStateArrays + 1;

/// torch.optim's names for the optimizer's state arrays. Those that it lacks are empty.
std::array<std::string_view, kStateArrays> state_array_names(OptimizerKind optimizer);

/// The arrays that a step with these settings uses, one bit each.
uint8_t state_arrays_used(OptimizerKind optimizer, const Hyperparameters& settings);

inline bool has_array(uint8_t arrays, size_t array) { return (arrays & (1U << array)) != 0; }

/// Sets a field by its name in torch.optim. Returns false if there is no such field.
bool set_hyperparameter(Hyperparameters& settings, std::string_view name, double value);
/// Every field, under that name.
std::vector<std::pair<std::string_view, double>> fields_of(const Hyperparameters& settings);

/// Throws UsageError for a value that would ruin the weights, such as a rate that is NaN.
void validate(const Hyperparameters& settings);

/// torch.optim's name for the first setting that an update of only the touched rows cannot honour.
std::optional<std::string_view> unsupported_for_rows(const Hyperparameters& settings);
/// Throws UsageError, naming the setting, if `tensor` has rows and one is such, or is negative.
void validate_for(const TensorSpec& tensor, const Hyperparameters& settings);

struct FieldDifference {
  std::string_view name;
  std::string first;
  std::string second;
};
std::optional<FieldDifference> first_difference(const Hyperparameters& a, const Hyperparameters& b);

}  // namespace shardstep
