#include "worker/core/model/job_checks.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <tuple>

#include <fmt/format.h>

#include "common/base/text.h"

namespace shardstep {
namespace {

bool widens_to_float32(DType dtype) {
  return dtype == DType::Float32 || dtype == DType::Float16 || dtype == DType::BFloat16;
}

void check_size(const TensorSpec& tensor, const TensorView& view, bool has_usable_dtype,
                std::string_view subject) {
  if (view && has_usable_dtype && view.elements == element_count(tensor) &&
      view.shape.size() <= limits::kDimensions) {
    return;
  }
  throw UsageError(fmt::format(
      "{} was {} {} when the optimizer was made, and now {} is {}. {}", quote(tensor.name),
      dtype_name(tensor.dtype), format_shape(tensor.shape), subject,
      view ? fmt::format("{} with {} elements", dtype_name(view.dtype), view.elements) : "gone",
      tensor.kind == TensorKind::Buffer
          ? "Keep buffers at one size, or turn broadcast_buffers off."
          : "Convert and resize the model before making the optimizer."));
}

std::string device_name(int device) { return device < 0 ? "cpu" : fmt::format("cuda:{}", device); }

void check_device(const TensorSpec& tensor, const TensorView& view, int device) {
  if (view.device == device) return;
  throw UsageError(fmt::format(
      "{} is on {}, and this worker trains on {}. Move the whole model to one device before making "
      "the optimizer.",
      quote(tensor.name), device_name(view.device), device_name(device)));
}

void describe_rows(TensorSpec& tensor, OptimizerKind optimizer, const Hyperparameters& settings) {
  tensor.initial_accumulator = static_cast<float>(settings.initial_accumulator_value);
  if (tensor.kind == TensorKind::Sparse) {
    tensor.row_optimizer = optimizer;
  } else {
    // So that two tables with one seed do not begin with the same rows.
    tensor.seed += hash_all(
        {.data = tensor.name.data(), .dtype = DType::UInt8, .elements = tensor.name.size()});
  }
}

/// The servers see only weights and their changes, whatever the optimizer and its gradients are.
void describe_local_steps(const Settings& settings, JobSpec& spec) {
  spec.optimizer = OptimizerKind::SGD;
  spec.grace_ms =
      static_cast<uint32_t>(std::min<double>(std::ceil(settings.grace_seconds * 1000), UINT32_MAX));
  for (TensorSpec& tensor : spec.tensors) {
    if (tensor.kind == TensorKind::Sparse) tensor.kind = TensorKind::Parameter;
  }
}

}  // namespace

JobSpec describe_job(const Settings& settings, bool local_frozen, std::vector<TensorSpec> tensors,
                     OptimizerKind optimizer, const ParameterGroups& groups) {
  JobSpec spec{.name = settings.job,
               .tensors = std::move(tensors),
               .optimizer = optimizer,
               .world_size = settings.slots,
               .timeout_ms = settings.timeout_ms,
               .server_ids = std::vector<uint64_t>(settings.servers.size()),
               .mode = settings.mode,
               .resume = settings.resume,
               .checkpoint_every = settings.checkpoint_every,
               .checkpoint_seconds = settings.checkpoint_seconds,
               .checkpoint_keep = settings.checkpoint_keep,
               .max_staleness = settings.max_staleness,
               .scale_by_staleness = settings.scale_by_staleness,
               .seed = settings.mode == Mode::Elastic ? settings.seed : 0,
               .bf16_gradients = settings.bf16_gradients,
               .bf16_weights = settings.bf16_weights && (optimizer != OptimizerKind::OnWorkers ||
                                                         settings.mode == Mode::Local),
               .ema_decay = settings.ema_decay,
               .codec = settings.codec,
               .local_steps = settings.local_steps,
               .fragments = settings.fragments,
               .outer_lr = settings.outer_lr,
               .outer_momentum = settings.outer_momentum,
               .replicas = optimizer == OptimizerKind::None ? 1 : settings.replicas,
               .cut_for = settings.cut_for};
  if (spec.mode == Mode::Local && !is_process_group(spec)) describe_local_steps(settings, spec);
  for (const Address& server : settings.servers) spec.addresses.push_back(server.str());
  for (size_t i = 0; i < spec.tensors.size() && spec.tensors[i].host.empty(); ++i) {
    if (has_rows(spec.tensors[i]))
      describe_rows(spec.tensors[i], optimizer, groups.settings.at(groups.of_tensor[i]));
    TensorKind& kind = spec.tensors[i].kind;
    if (kind == TensorKind::Frozen && local_frozen) kind = TensorKind::Local;
    // Another optimizer may train it, so it cannot be local; but this job is unlikely to.
    if (kind == TensorKind::Parameter && groups.of_tensor[i] < 0 &&
        optimizer != OptimizerKind::OnWorkers)
      kind = TensorKind::Frozen;
  }
  spec.chunk_bytes = settings.chunk_bytes_for(chunked_bytes(spec));
  validate(spec);
  return spec;
}

void check_no_overlap(const JobSpec& spec, std::span<const TensorView> values) {
  std::vector<std::tuple<uintptr_t, uintptr_t, size_t>> extents;  // Begin, end and tensor.
  for (size_t i = 0; i < values.size(); ++i) {
    const TensorView& value = values[i];
    const TensorKind kind = spec.tensors[i].kind;
    if ((kind != TensorKind::Parameter && kind != TensorKind::Sparse) || value.elements == 0)
      continue;
    uint64_t reach = value.contiguous() ? value.elements : 1;
    for (size_t dim = 0; dim < value.shape.size(); ++dim) {
      reach += (value.shape[dim] - 1) * value.strides[dim];
    }
    const auto begin = reinterpret_cast<uintptr_t>(value.data);
    extents.emplace_back(begin, begin + reach * dtype_size(value.dtype), i);
  }
  std::sort(extents.begin(), extents.end());
  for (size_t i = 1; i < extents.size(); ++i) {
    if (std::get<0>(extents[i]) >= std::get<1>(extents[i - 1])) continue;
    throw UsageError(fmt::format(
        "{} and {} are two parameters in the same memory. To tie them, keep one parameter and "
        "transpose or slice it in forward.",
        quote(spec.tensors[std::get<2>(extents[i - 1])].name),
        quote(spec.tensors[std::get<2>(extents[i])].name)));
  }
}

void check_value(const TensorSpec& tensor, const TensorView& value, int device) {
  check_size(tensor, value, value.dtype == tensor.dtype, "it");
  check_device(tensor, value, device);
}

void check_gradient(const TensorSpec& tensor, const TensorView& gradient, int device) {
  if (tensor.kind == TensorKind::Local) {
    throw UsageError(fmt::format(
        "{} has a gradient, but it was frozen at the start and local_frozen kept it off the "
        "servers. Turn local_frozen off to train it later.",
        quote(tensor.name)));
  }
  check_size(tensor, gradient, widens_to_float32(gradient.dtype), "its gradient");
  check_device(tensor, gradient, device);
}

void check_state(const TensorSpec& tensor, const TensorView& array) {
  check_size(tensor, array, widens_to_float32(array.dtype), "its optimizer state");
  check_device(tensor, array, -1);
}

TensorSpec describe_table(const std::string& name, int64_t dim, const std::string& optimizer,
                          uint64_t seed, double init_std) {
  const std::map<std::string, OptimizerKind> kinds = {
      {"sgd", OptimizerKind::SGD},
      {"adagrad", OptimizerKind::Adagrad},
      {"rowwise_adagrad", OptimizerKind::RowwiseAdagrad},
      {"sparse_adam", OptimizerKind::SparseAdam}};
  const auto kind = kinds.find(optimizer);
  if (kind == kinds.end()) {
    throw UsageError(
        fmt::format("table {} has the optimizer {}, and it must be one of: sgd, adagrad, "
                    "rowwise_adagrad, sparse_adam.",
                    quote(name), quote(optimizer)));
  }
  if (dim < 1 || dim > limits::kRowElements) {
    throw UsageError(fmt::format("table {} has dim {}, and it must be from 1 to {}.", quote(name),
                                 dim, limits::kRowElements));
  }
  return {.name = name,
          .shape = {dim},
          .kind = TensorKind::Table,
          .row_optimizer = kind->second,
          .seed = seed,
          .init_std = static_cast<float>(init_std)};
}

}  // namespace shardstep
