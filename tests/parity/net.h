#pragma once

#include <torch/nn.h>

namespace shardstep::parity {

/// net.py's Net, with the same names in the same order.
struct Net : torch::nn::Module {
  /// A Linear whose weight belongs to another.
  struct Tied : torch::nn::Module {
    explicit Tied(const at::Tensor& shared)
        : weight(register_parameter("weight", shared)),
          bias(register_parameter("bias", torch::zeros({shared.size(0)}))) {}
    at::Tensor weight;
    at::Tensor bias;
  };

  Net(int64_t seed, bool counts_positives) {
    if (counts_positives) positives = register_buffer("positives", torch::tensor(seed));
  }

  at::Tensor forward(const at::Tensor& inputs, bool use_branch = true) {
    if (positives.defined()) positives += (inputs > 0).sum();
    at::Tensor hidden = inner(norm(conv(inputs)).tanh().flatten(1)).tanh();
    hidden = at::linear(first(hidden).tanh(), second->weight, second->bias).tanh();
    if (use_branch) hidden = hidden + branch(hidden).tanh();
    return head(hidden) * scale + nothing.sum();
  }

  at::Tensor scale = register_parameter("scale", torch::ones({}));
  at::Tensor nothing = register_parameter("nothing", torch::zeros({0, 3}));
  torch::nn::Conv2d conv =
      register_module("conv", torch::nn::Conv2d(torch::nn::Conv2dOptions(2, 4, 3).bias(false)));
  torch::nn::BatchNorm2d norm = register_module("norm", torch::nn::BatchNorm2d(4));
  torch::nn::Linear inner = register_module("inner", torch::nn::Linear(64, 72));
  torch::nn::Linear first = register_module("first", torch::nn::Linear(72, 72));
  std::shared_ptr<Tied> second = register_module("second", std::make_shared<Tied>(first->weight));
  torch::nn::Linear branch = register_module("branch", torch::nn::Linear(72, 72));
  torch::nn::Linear head = register_module("head", torch::nn::Linear(72, 3));
  at::Tensor positives;
};

}  // namespace shardstep::parity
