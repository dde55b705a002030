#include "common/job/manifest.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <functional>
#include <numeric>
#include <unordered_set>
#include <utility>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "common/base/text.h"
#include "shardstep/error.h"

namespace shardstep {
namespace {

struct DTypeFacts {
  std::string_view name;
  size_t size;
};

// In the order of wire::DType.
constexpr std::array<DTypeFacts, static_cast<size_t>(DType::MAX) + 1> kDTypes = {{
    {"float32", 4},
    {"float16", 2},
    {"bfloat16", 2},
    {"float64", 8},
    {"int64", 8},
    {"int32", 4},
    {"int16", 2},
    {"int8", 1},
    {"uint8", 1},
    {"bool", 1},
    {"complex64", 8},
    {"complex128", 16},
}};

void validate_range(std::string_view what, uint64_t value, uint64_t lowest, uint64_t highest) {
  if (value < lowest || value > highest) {
    throw UsageError(
        fmt::format("{} must be from {} to {}, and it is {}.", what, lowest, highest, value));
  }
}

void validate_tensor(const TensorSpec& tensor) {
  validate_name("tensor", tensor.name);
  for (const std::string& alias : tensor.aliases) validate_name("tensor", alias);
  const auto reject = [&](std::string_view why) {
    throw UsageError(fmt::format("tensor {} {}.", quote(tensor.name), why));
  };
  if (tensor.dtype > DType::MAX || tensor.kind > TensorKind::MAX) reject("is of an unknown type");
  if (tensor.row_optimizer > OptimizerKind::MAX) reject("has an unknown optimizer");
  if (!tensor.host.empty() && tensor.kind > TensorKind::Buffer)
    reject(fmt::format("is {}, which a remote module's cannot be", kind_phrase(tensor.kind)));
  if (tensor.shape.size() > limits::kDimensions) {
    reject(fmt::format("has more than {} dimensions", limits::kDimensions));
  }
  if (!is_possible_shape(tensor.shape))
    reject(fmt::format("has the impossible shape {}", format_shape(tensor.shape)));
  if (has_rows(tensor)) {
    if (tensor.shape.size() != (tensor.kind == TensorKind::Sparse ? 2 : 1) ||
        tensor.shape.back() < 1 || tensor.shape.back() > limits::kRowElements) {
      reject(fmt::format("has shape {}, and a row must have a dimension from 1 to {}",
                         format_shape(tensor.shape), limits::kRowElements));
    }
    if (!steps_rows(tensor.row_optimizer)) {
      reject(
          fmt::format("has sparse gradients, which {} cannot apply. Use SGD, Adagrad or "
                      "SparseAdam, or sparse=False",
                      EnumNameOptimizerKind(tensor.row_optimizer)));
    }
    if (!std::isfinite(tensor.init_std) || tensor.init_std < 0 ||
        !std::isfinite(tensor.initial_accumulator) || tensor.initial_accumulator < 0) {
      reject("needs an init_std and an initial_accumulator_value of 0 or more");
    }
  }
  const bool mastered = tensor.kind != TensorKind::Local && wire_dtype(tensor) != tensor.dtype;
  if (mastered && tensor.dtype != DType::Float16 && tensor.dtype != DType::BFloat16) {
    reject(fmt::format(
        "is a {} parameter, and master weights are float32. Use float32, bfloat16 or float16{}",
        dtype_name(tensor.dtype),
        tensor.kind == TensorKind::Frozen ? ", or keep frozen tensors local with local_frozen"
                                          : ", or DDP with the backend \"shardstep\""));
  }
}

void validate_for_workers(const JobSpec& spec) {
  if (is_open(spec)) {
    throw UsageError(fmt::format(
        "step_on=\"workers\" and the backend \"shardstep\" need every rank at once, and this job "
        "is {}.",
        mode_name(spec.mode)));
  }
  for (const TensorSpec& tensor : spec.tensors) {
    if (!has_rows(tensor) && tensor.host.empty()) continue;
    throw UsageError(fmt::format(
        "{} is {}, so the servers must step it, and this job has step_on=\"workers\". {}",
        quote(tensor.name), tensor.host.empty() ? kind_phrase(tensor.kind) : "in a remote module",
        tensor.kind == TensorKind::Sparse
            ? "Use sparse=False, or DDP with the backend \"shardstep\"."
            : "Give it a DistributedOptimizer of its own."));
  }
}

void validate_ema(const JobSpec& spec) {
  if (!(spec.ema_decay > 0 && spec.ema_decay < 1)) {
    throw UsageError(
        fmt::format("ema_decay is {}, and it must be above 0 and below 1.", spec.ema_decay));
  }
  if (spec.mode == Mode::Async || spec.mode == Mode::Local || reduces(spec)) {
    throw UsageError(fmt::format(
        "ema_decay has the servers average the weights after each of their steps, and this job {}. "
        "Keep a torch.optim.swa_utils.AveragedModel instead.",
        spec.mode == Mode::Async ? "is asynchronous" : "steps on its workers"));
  }
  for (const TensorSpec& tensor : spec.tensors) {
    if (!has_rows(tensor) && tensor.host.empty()) continue;
    throw UsageError(fmt::format("ema_decay is for a model's own dense tensors, and {} is {}.",
                                 quote(tensor.name),
                                 has_rows(tensor) ? kind_phrase(tensor.kind) : "remote"));
  }
}

void validate_codec(const JobSpec& spec) {
  if (spec.codec > Codec::MAX || spec.bf16_gradients || spec.bf16_weights)
    throw UsageError("the wire has an unknown value.");
  if (spec.codec == Codec::Int4 && spec.mode != Mode::Local) {
    throw UsageError(
        "wire=\"int4\" is for mode=\"local\". It is too coarse for one step's gradient: use "
        "\"int8\".");
  }
  if (spec.mode == Mode::Async) {
    throw UsageError(
        "wire=\"int8\" sends each step's change to the weights, and no two workers of an "
        "asynchronous job have the same weights. Use \"bf16\".");
  }
}

void validate_replicas(const JobSpec& spec) {
  if (spec.replicas == 0 || spec.replicas > spec.addresses.size()) {
    throw UsageError(fmt::format(
        "replicas is {}, and the server list has {}. Each copy needs a server of its own.",
        spec.replicas, spec.addresses.size()));
  }
  if (is_process_group(spec)) throw UsageError("a process group has nothing to replicate.");
  if (const std::vector<std::string> hosts = hosts_of(spec); !hosts.empty()) {
    throw UsageError(fmt::format(
        "the remote module {} cannot follow a job to other servers, so replicas must be 1.",
        quote(hosts.front())));
  }
}

void validate_local(const JobSpec& spec) {
  validate_range("local_steps", spec.local_steps, 1, limits::kLocalSteps);
  validate_range("fragments", spec.fragments, 1, std::min(spec.local_steps, limits::kFragments));
  if (spec.optimizer != OptimizerKind::SGD || !std::isfinite(spec.outer_lr) || spec.outer_lr <= 0 ||
      !(spec.outer_momentum >= 0 && spec.outer_momentum < 1)) {
    throw UsageError(fmt::format(
        "outer_lr is {} and outer_momentum {}. The rate must be above 0, and the momentum 0 or "
        "more and below 1.",
        spec.outer_lr, spec.outer_momentum));
  }
  if (spec.grace_ms == 0)
    throw UsageError("grace is 0, so each round would go on with only its first worker.");
  for (const TensorSpec& tensor : spec.tensors) {
    if (!has_rows(tensor)) continue;
    throw UsageError(fmt::format(
        "{} is {}, which needs the servers at every step, and this job has mode=\"local\". Use a "
        "torch.nn.Embedding.",
        quote(tensor.name), kind_phrase(tensor.kind)));
  }
}

}  // namespace

std::string_view kind_phrase(TensorKind kind) {
  constexpr std::array kPhrases = {"trained", "frozen",  "a buffer",       "frozen and local",
                                   "sparse",  "a table", "optimizer state"};
  return kPhrases.at(static_cast<size_t>(kind));
}

std::string_view mode_name(Mode mode) {
  constexpr std::array kNames = {"fixed and synchronous", "asynchronous", "elastic",
                                 "one of local steps"};
  return kNames.at(static_cast<size_t>(mode));
}

std::string_view wire_name(const JobSpec& spec) {
  if (spec.codec != Codec::None) return spec.codec == Codec::Int8 ? "int8" : "int4";
  constexpr std::array kNames = {"fp32", "bf16-gradients", "bf16-weights", "bf16"};
  return kNames.at((spec.bf16_gradients ? 1 : 0) + (spec.bf16_weights ? 2 : 0));
}

std::string_view optimizer_phrase(OptimizerKind optimizer) {
  return optimizer == OptimizerKind::OnWorkers ? "one with step_on=\"workers\""
                                               : EnumNameOptimizerKind(optimizer);
}

size_t dtype_size(DType dtype) { return kDTypes.at(static_cast<size_t>(dtype)).size; }

std::string_view dtype_name(DType dtype) { return kDTypes.at(static_cast<size_t>(dtype)).name; }

std::optional<DType> dtype_named(std::string_view name) {
  for (const DType dtype : wire::EnumValuesDType()) {
    if (dtype_name(dtype) == name) return dtype;
  }
  return std::nullopt;
}

bool is_possible_shape(std::span<const int64_t> shape) {
  uint64_t elements = 1;
  return std::all_of(shape.begin(), shape.end(), [&](int64_t size) {
    return size >= 0 && !__builtin_mul_overflow(elements, std::max<int64_t>(size, 1), &elements) &&
           elements <= limits::kElements;
  });
}

uint64_t element_count(std::span<const int64_t> shape) {
  return std::accumulate(shape.begin(), shape.end(), uint64_t{1}, std::multiplies<>());
}

std::string job_label(const JobSpec& spec) { return "job " + quote(spec.name); }

uint64_t chunked_bytes(const JobSpec& spec) {
  uint64_t bytes = 0;
  for (const TensorSpec& tensor : spec.tensors) {
    if (tensor.kind == TensorKind::Local || has_rows(tensor)) continue;
    bytes += element_count(tensor) * dtype_size(wire_dtype(tensor));
  }
  return bytes;
}

std::vector<std::string> hosts_of(const JobSpec& spec) {
  std::vector<std::string> hosts;
  for (const TensorSpec& tensor : spec.tensors) {
    if (!tensor.host.empty() && (hosts.empty() || hosts.back() != tensor.host))
      hosts.push_back(tensor.host);
  }
  return hosts;
}

void validate_name(std::string_view what, const std::string& name) {
  if (name.empty() || name.size() > limits::kNameBytes) {
    throw UsageError(fmt::format("a {} name must have 1 to {} bytes, and {} has {}.", what,
                                 limits::kNameBytes, quote(name.substr(0, 60)), name.size()));
  }
  if (!is_utf8(name)) {
    throw UsageError(fmt::format("the {} name {} is not UTF-8.", what, quote(name)));
  }
}

void validate(const JobSpec& spec) {
  validate_name("job", spec.name);
  validate_range("the world size", spec.world_size, 1, limits::kWorkers);
  validate_range("the number of servers", spec.addresses.size(), 1, limits::kServers);
  validate_range("the number of server ids", spec.server_ids.size(), spec.addresses.size(),
                 spec.addresses.size());
  validate_range("the number of tensors", spec.tensors.size(), is_process_group(spec) ? 0 : 1,
                 is_process_group(spec) ? 0 : limits::kTensors);
  validate_range("the chunk size in bytes", spec.chunk_bytes, limits::kMinChunkBytes,
                 limits::kMaxChunkBytes);
  validate_range("the timeout in milliseconds", spec.timeout_ms, limits::kMinTimeoutMs, UINT32_MAX);
  if (spec.optimizer > OptimizerKind::MAX) throw UsageError("the optimizer is of an unknown type.");
  if (spec.mode > Mode::MAX || spec.resume > Resume::MAX || !(spec.checkpoint_seconds >= 0)) {
    throw UsageError("the mode, resume or checkpoint_seconds has an unknown value.");
  }
  if (spec.mode == Mode::Async)
    validate_range("the slots of an asynchronous job", spec.world_size, 1, 1);
  validate_range("checkpoint_keep", spec.checkpoint_keep, 1, limits::kCheckpointsKept);
  for (const auto& address : spec.addresses) validate_name("server", address);
  for (const std::string& host : hosts_of(spec)) {
    validate_name("remote module", host);
    if (is_open(spec) || wire_name(spec) != "fp32") {
      throw UsageError(fmt::format(
          "the remote module {} is for fixed synchronous jobs with wire=fp32, and this one {}.",
          quote(host),
          is_open(spec) ? fmt::format("is {}", mode_name(spec.mode))
                        : fmt::format("sends {}", wire_name(spec))));
    }
  }

  validate_range("the number of servers that tensors are cut for", spec.cut_for, 0,
                 limits::kServers);
  if (spec.replicas != 1) validate_replicas(spec);
  if (reduces(spec)) validate_for_workers(spec);
  if (spec.ema_decay != 0) validate_ema(spec);
  if (spec.codec != Codec::None) validate_codec(spec);
  if (spec.mode == Mode::Local) validate_local(spec);

  std::unordered_set<std::string_view> names;
  bool were_remote = false;
  for (const TensorSpec& tensor : spec.tensors) {
    validate_tensor(tensor);
    if (tensor.kind == TensorKind::State) throw UsageError("a manifest lists optimizer state.");
    if (std::exchange(were_remote, !tensor.host.empty()) && tensor.host.empty())
      throw UsageError("the tensors of remote modules must come last.");
    if (!names.insert(tensor.name).second) {
      throw UsageError(fmt::format("two tensors are named {}.", quote(tensor.name)));
    }
    if (tensor.kind == TensorKind::Parameter && spec.optimizer >= OptimizerKind::SparseAdam &&
        !steps_on_workers(spec)) {
      throw UsageError(fmt::format(
          "{} is dense, and {} steps only sparse tensors. Give it to another optimizer.",
          quote(tensor.name), EnumNameOptimizerKind(spec.optimizer)));
    }
  }
  if (const uint64_t bytes = chunked_bytes(spec); bytes / spec.chunk_bytes > limits::kChunks) {
    throw UsageError(fmt::format("a model of {} would make more than {} chunks. Raise chunk_bytes.",
                                 format_bytes(bytes), limits::kChunks));
  }
}

void validate_state(std::span<const TensorSpec> tensors) {
  validate_range("the number of tensors in the optimizer's state", tensors.size(), 0,
                 limits::kTensors);
  for (const TensorSpec& tensor : tensors) {
    validate_tensor(tensor);
    if (tensor.kind != TensorKind::State)
      throw UsageError(quote(tensor.name) + " is not optimizer state.");
  }
}

std::string worker_label(uint32_t rank, const std::string& name) {
  return name.empty() ? fmt::format("rank {}", rank) : "worker " + quote(name);
}

}  // namespace shardstep
