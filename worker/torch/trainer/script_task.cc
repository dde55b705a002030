// A user's TorchScript model, on a safetensors file of inputs and targets.

#include <fmt/format.h>
#include <torch/csrc/jit/serialization/import.h>

#include "common/base/text.h"
#include "worker/torch/safetensors_io.h"
#include "worker/torch/trainer/task.h"

namespace shardstep::trainer {
namespace {

torch::jit::Module load_module(const std::string& path, c10::Device device) {
  if (!std::filesystem::is_regular_file(path)) {
    throw UsageError(fmt::format("--model {} is not mlp, cnn, gpt or a file.", quote(path)));
  }
  try {
    return torch::jit::load(path, device);
  } catch (const std::exception&) {
    throw DataError(fmt::format(
        "{} is not a whole TorchScript file. Write it with torch.jit.script(model).save(path); "
        "torch.save() makes another format.",
        quote(path)));
  }
}

Examples find_examples(const TensorMap& tensors, const std::string& prefix, const Flags& flags) {
  const auto find = [&](const std::string& name) {
    if (const auto found = tensors.find(name); found != tensors.end()) return found->second;
    std::string names;
    for (const auto& [other, tensor] : tensors) names += (names.empty() ? "" : ", ") + quote(other);
    throw DataError(fmt::format("{} has no tensor named {}. It has: {}.", quote(flags.data),
                                quote(name), names.substr(0, 400)));
  };
  Examples examples{find(prefix + "inputs"), find(prefix + "targets")};
  if (examples.inputs.dim() == 0 || examples.targets.dim() == 0 || examples.inputs.size(0) == 0 ||
      examples.inputs.size(0) != examples.targets.size(0)) {
    throw DataError(fmt::format(
        "{0} has \"{1}inputs\" of shape {2} and \"{1}targets\" of shape {3}. Both need one row for "
        "each example.",
        quote(flags.data), prefix, format_shape(examples.inputs.sizes()),
        format_shape(examples.targets.sizes())));
  }
  return examples;
}

template <typename Slots>
NamedTensors to_named_tensors(const Slots& slots) {
  NamedTensors tensors;
  for (const auto& slot : slots) tensors.emplace_back(slot.name, slot.value);
  return tensors;
}

}  // namespace

Task script_task(const Flags& flags, c10::Device device) {
  torch::jit::Module module = load_module(flags.model, device);  // Copies share the model.
  const TensorMap data = load_tensors(flags.data);
  Task task{.train = find_examples(data, "", flags)};
  if (data.contains("test_inputs") || data.contains("test_targets")) {
    task.test = find_examples(data, "test_", flags);
  }
  task.tensors = {to_named_tensors(module.named_parameters()),
                  [module] { return to_named_tensors(module.named_buffers()); }};
  if (task.tensors.parameters.empty()) {
    throw DataError(fmt::format("{} has no parameters. Was it frozen?", quote(flags.model)));
  }
  const auto dtype = task.tensors.parameters.front().second.scalar_type();
  task.forward = [module, dtype](const at::Tensor& inputs) mutable {
    // NumPy makes float64 unless it is told otherwise.
    return module.forward({inputs.is_floating_point() ? inputs.to(dtype) : inputs}).toTensor();
  };
  task.set_training = [module](bool on) mutable { module.train(on); };
  return task;
}

}  // namespace shardstep::trainer
