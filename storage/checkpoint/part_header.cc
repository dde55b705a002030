#include "storage/checkpoint/part_header.h"

#include <algorithm>
#include <cmath>
#include <concepts>
#include <stdexcept>

#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include "common/base/text.h"
#include "common/job/metrics.h"
#include "storage/files/json_integer.h"

namespace shardstep {
namespace {

using nlohmann::json;

/// `T` is `Struct`, const or not.
template <typename T, typename Struct>
concept Is = std::same_as<std::remove_const_t<T>, Struct>;

void fields(Is<TensorSpec> auto& tensor, auto field) {
  field("name", tensor.name);
  field("shape", tensor.shape);
  field("dtype", tensor.dtype);
  field("kind", tensor.kind);
  field("aliases", tensor.aliases);
  field("hash", tensor.hash);
  field("transient", tensor.transient);
  field("row_optimizer", tensor.row_optimizer);
  field("initial_accumulator", tensor.initial_accumulator);
  field("seed", tensor.seed);
  field("init_std", tensor.init_std);
}

void fields(Is<JobSpec> auto& spec, auto field) {
  field("name", spec.name);
  field("tensors", spec.tensors);
  field("optimizer", spec.optimizer);
  field("world_size", spec.world_size);
  field("chunk_bytes", spec.chunk_bytes);
  field("mode", spec.mode);
  field("ema_decay", spec.ema_decay);
}

void fields(Is<StateIndex> auto& index, auto field) {
  field("steps", index.steps);
  field("arrays", index.arrays);
}

void fields(Is<NamedState> auto& state, auto field) {
  field("rank", state.rank);
  field("name", state.name);
}

void fields(Is<Metric> auto& metric, auto field) {
  field("name", metric.name);
  field("sum", metric.sum);
  field("weight", metric.weight);
}

void fields(Is<Progress> auto& progress, auto field) {
  field("steps", progress.steps);
  field("groups", progress.groups);
  field("first_groups", progress.first_groups);
  field("group_of", progress.group_of);
  field("scheduled", progress.scheduled);
  field("states", progress.states);
  field("skipped", progress.skipped);
  field("host_sizes", progress.host_sizes);
  field("metrics", progress.metrics);
  field("epochs", progress.epochs);
  field("ends_epoch", progress.ends_epoch);
  field("owes_validation", progress.owes_validation);
  field("owes_after_step", progress.owes_after_step);
  field("validation", progress.validation);
  field("concluded", progress.concluded);
  field("settings", progress.settings);
}

void fields(Is<PartHeader> auto& header, auto field) {
  field("serial", header.name.serial);
  field("step", header.name.step);
  field("shards", header.name.shards);
  field("shard", header.shard);
  field("job_id", header.job_id);
  field("checkpoint_id", header.checkpoint_id);
  field("epoch", header.epoch);
  field("time_ms", header.time_ms);
  field("job", header.spec);
  field("imported", header.imported);
  field("index", header.index);
  field("progress", header.progress);
}

const char* const* names_of(DType /*unused*/) { return wire::EnumNamesDType(); }
const char* const* names_of(TensorKind /*unused*/) { return wire::EnumNamesTensorKind(); }
const char* const* names_of(OptimizerKind /*unused*/) { return wire::EnumNamesOptimizerKind(); }
const char* const* names_of(wire::Mode /*unused*/) { return wire::EnumNamesMode(); }

template <typename T>
json encode(const T& value) {
  if constexpr (std::is_integral_v<T>) {
    return value;
  } else if constexpr (std::is_floating_point_v<T>) {
    return std::isfinite(value) ? json(value) : json(fmt::to_string(value));
  } else if constexpr (std::is_enum_v<T>) {
    return names_of(value)[static_cast<size_t>(value)];
  } else if constexpr (std::same_as<T, std::string>) {
    // A name may be any bytes, and a JSON string may not.
    return printable(value) == value ? json(value)
                                     : json(std::vector<uint8_t>(value.begin(), value.end()));
  } else if constexpr (std::same_as<T, Hyperparameters>) {
    json object;
    for (const auto& [name, number] : fields_of(value)) object[std::string(name)] = encode(number);
    return object;
  } else if constexpr (requires { value.size(); }) {
    json array = json::array();
    for (const auto& element : value) array.push_back(encode(element));
    return array;
  } else {
    json object;
    fields(value, [&](const char* name, const auto& member) { object[name] = encode(member); });
    return object;
  }
}

/// Throws json::exception or std::logic_error.
template <typename T>
void decode(const json& stored, T& value) {
  if constexpr (std::same_as<T, bool>) {
    value = stored.get<bool>();
  } else if constexpr (std::is_integral_v<T>) {
    value = json_integer<T>(stored);
  } else if constexpr (std::is_floating_point_v<T>) {
    value = static_cast<T>(stored.is_string() ? std::stod(stored.get<std::string>())
                                              : stored.get<double>());
  } else if constexpr (std::is_enum_v<T>) {
    const auto name = stored.get<std::string>();
    const char* const* names = names_of(value);
    size_t i = 0;
    while (names[i] != nullptr && name != names[i]) ++i;
    if (names[i] == nullptr) throw std::invalid_argument(quote(name) + " is unknown");
    value = static_cast<T>(i);
  } else if constexpr (std::same_as<T, std::string>) {
    if (stored.is_string()) return void(value = stored.get<std::string>());
    for (const json& byte : stored) value.push_back(static_cast<char>(json_integer<uint8_t>(byte)));
  } else if constexpr (std::same_as<T, Hyperparameters>) {
    for (const auto& entry : stored.items()) {
      double number = 0;
      decode(entry.value(), number);
      set_hyperparameter(value, entry.key(), number);
    }
  } else if constexpr (requires { value.size(); }) {
    for (const json& element : stored) decode(element, value.emplace_back());
  } else {
    fields(value, [&](const char* name, auto& member) {
      if (stored.contains(name)) decode(stored.at(name), member);
    });
  }
}

/// Readers work out sizes from the shape.
void check_shape(const TensorSpec& tensor) {
  bool possible = is_possible_shape(tensor.shape);
  if (has_rows(tensor)) {
    const size_t dimensions = tensor.kind == TensorKind::Sparse ? 2 : 1;
    possible = possible && tensor.shape.size() == dimensions && tensor.shape.back() > 0;
  }
  if (!possible) {
    throw std::invalid_argument(fmt::format("tensor {} has the impossible shape {}",
                                            quote(tensor.name), format_shape(tensor.shape)));
  }
}

void check_tensors(const PartHeader& header) {
  const std::vector<TensorSpec>& tensors = header.spec.tensors;
  for (const TensorSpec& tensor : tensors) {
    check_shape(tensor);
    if (header.imported && tensor.kind != TensorKind::Buffer)
      throw std::invalid_argument("an import has only plain tensors");
  }
  if (!header.imported && (header.index.steps.size() != tensors.size() ||
                           header.index.arrays.size() != tensors.size())) {
    throw std::invalid_argument("its tensors and their optimizer state differ in number");
  }
}

/// The oldest whose readers would not take it wrongly.
uint64_t format_of(const PartHeader& header) {
  if (header.spec.mode == Mode::Local) return 4;
  if (header.spec.ema_decay != 0 || header.progress.concluded) return 3;
  return steps_on_workers(header.spec) ? 2 : 1;
}

}  // namespace

std::string encode_header(const PartHeader& header) {
  json stored = encode(header);
  stored["format"] = format_of(header);
  json& lengths = stored["state_bytes"] = json::array();
  for (const NamedState& state : header.progress.states) lengths.push_back(state.value.size());
  return stored.dump();
}

DecodedHeader decode_header(std::string_view text, const std::filesystem::path& file) {
  const auto damaged = [&](const std::exception& error) {
    return DamageError(fmt::format("{} has a malformed header: {}.", quote(file.string()),
                                   printable(error.what())));
  };
  try {
    const json stored = json::parse(text);
    if (const auto format = json_integer<uint64_t>(stored.at("format")); format > kPartFormat) {
      throw NewerFormatError(
          fmt::format("{} has format {}, and this release reads up to {}. Upgrade it.",
                      quote(file.string()), format, kPartFormat));
    }
    DecodedHeader decoded;
    decode(stored, decoded.header);
    decode(stored.at("state_bytes"), decoded.state_bytes);
    check_tensors(decoded.header);
    if (decoded.state_bytes.size() != decoded.header.progress.states.size()) {
      throw std::invalid_argument("its states and their lengths differ in number");
    }
    return decoded;
  } catch (const json::exception& error) {
    throw damaged(error);
  } catch (const std::logic_error& error) {
    throw damaged(error);
  }
}

}  // namespace shardstep
