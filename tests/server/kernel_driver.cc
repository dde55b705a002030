// Lets test_optimizers.py run the kernels on every Highway target that this host has:
// kernel-driver OPTIMIZER INPUT OUTPUT.
//
// INPUT has "weights" [n], "gradients" [steps, slots, n], and each hyperparameter as float64
// [steps]. OUTPUT gets "TARGET/weights" and "TARGET/STATE".

#include <algorithm>

#include <hwy/targets.h>

#include "server/optim/kernels.h"
#include "storage/files/safetensors.h"

namespace shardstep {
namespace {

StoredTensors train(OptimizerKind optimizer, const StoredTensors& input) {
  const StoredTensor& gradients = input.at("gradients");
  const int64_t slots = gradients.shape[1];
  const int64_t count = gradients.shape[2];
  const BytePool pool;
  const Bytes weights = pool.take_copy(input.at("weights").data);
  StoredTensors output = {{"weights", {DType::Float32, {count}, weights}}};
  kernels::Parameters parameters{weights.at<float>(), weights.at<float>()};

  uint8_t arrays = 0;
  for (int64_t step = 0; step < gradients.shape[0]; ++step) {
    Hyperparameters settings;
    for (const auto& [name, values] : input) {
      if (values.dtype == DType::Float64) {
        set_hyperparameter(settings, name, values.data.at<double>()[step]);
      }
    }
    const UpdateRule rule = make_rule(optimizer, settings, step + 1, arrays);
    arrays |= rule.arrays;
    for (size_t array = 0; array < kStateArrays; ++array) {
      if (!has_array(rule.new_arrays, array)) continue;
      const Bytes block = pool.take(weights.size());
      output[std::string(state_array_names(optimizer)[array])] = {DType::Float32, {count}, block};
      parameters.state[array] = parameters.new_state[array] = block.at<float>();
      std::fill_n(block.at<float>(), count, rule.initial_state);
    }
    std::vector<const float*> inputs;
    inputs.reserve(slots);
    for (int64_t slot = 0; slot < slots; ++slot) {
      inputs.push_back(gradients.data.at<float>() + (step * slots + slot) * count);
    }
    if (!kernels::step(rule, {inputs, 1.0F / static_cast<float>(slots)}, parameters, count))
      return {};
  }
  return output;
}

}  // namespace
}  // namespace shardstep

int main(int argc, char** argv) {
  using namespace shardstep;
  if (argc != 4) return 64;
  const StoredTensors input = read_safetensors(argv[2]);
  StoredTensors output;
  for (const OptimizerKind optimizer : wire::EnumValuesOptimizerKind()) {
    if (std::string_view(argv[1]) != EnumNameOptimizerKind(optimizer)) continue;
    for (const int64_t target : hwy::SupportedAndGeneratedTargets()) {
      hwy::SetSupportedTargetsForTest(target);
      for (const auto& [name, tensor] : train(optimizer, input)) {
        output[hwy::TargetName(target) + ("/" + name)] = tensor;
      }
    }
  }
  write_safetensors(argv[3], output);
}
