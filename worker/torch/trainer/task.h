#pragma once

#include <functional>
#include <memory>
#include <optional>

#include "shardstep/distributed_optimizer.h"
#include "worker/torch/trainer/flags.h"

namespace shardstep::trainer {

/// Examples along the first dimension. Integer targets are classes, which the model scores along
/// its last dimension; floating targets are fitted by mean squared error.
struct Examples {
  at::Tensor inputs;
  at::Tensor targets;
};

/// A model and the data for it.
struct Task {
  Examples train;
  std::optional<Examples> test;
  ModelTensors tensors;
  std::function<at::Tensor(const at::Tensor&)> forward;
  std::function<void(bool)> set_training;

  template <typename Module>
  void set_model(const std::shared_ptr<Module>& model) {
    tensors = tensors_of(*model);
    forward = [model](const at::Tensor& inputs) { return model->forward(inputs); };
    set_training = [model](bool on) { model->train(on); };
  }
};

// Each throws DataError for a bad file, and UsageError for bad flags.
Task image_task(const Flags& flags);
Task text_task(const Flags& flags);
Task script_task(const Flags& flags, c10::Device device);

}  // namespace shardstep::trainer
