#include "tests/remote/cpp_ends.h"

#include <future>
#include <iomanip>
#include <iostream>

#include <shardstep/distributed_optimizer.h>
#include <shardstep/remote_module.h>
#include <torch/nn/modules/batchnorm.h>
#include <torch/nn/modules/container/sequential.h>
#include <torch/nn/modules/linear.h>
#include <torch/optim/sgd.h>

namespace {

torch::nn::Linear waves(int64_t inputs, int64_t outputs) {
  torch::nn::Linear layer(inputs, outputs);
  const at::NoGradGuard no_grad;
  for (at::Tensor& parameter : layer->parameters())
    parameter.copy_(at::arange(parameter.numel()).add(1).sin().view_as(parameter));
  return layer;
}

void serve_both() {
  auto function = std::async(std::launch::async, [] {
    shardstep::serve("scale", [](const shardstep::RemoteArguments& arguments) -> c10::IValue {
      if (arguments.at(1).isString()) throw std::invalid_argument(arguments[1].toStringRef());
      return c10::ivalue::Tuple::create(arguments[0].toTensor() * arguments[1].toDouble(), "done");
    });
  });
  torch::nn::Sequential layer(torch::nn::BatchNorm1d(3), waves(3, 2));
  torch::optim::SGD optimizer(layer->parameters(), torch::optim::SGDOptions(0.05).momentum(0.9));
  shardstep::serve(
      "layer", *layer,
      [&](const shardstep::RemoteArguments& x) { return layer->forward(x.at(0).toTensor()); },
      &optimizer);
  function.get();
}

void call_both() {
  const shardstep::RemoteModule layer("layer");
  shardstep::RemoteModule scale("scale");
  torch::nn::Sequential model(waves(2, 3), layer);
  shardstep::DistributedOptimizer optimizer(*model, torch::optim::SGD(model->parameters(), 0.01));
  const at::Tensor x = at::arange(8).cos().view({4, 2});
  std::cout << std::setprecision(9);
  for (int step = 0; step < 5; ++step) {
    model->zero_grad();
    const c10::IValue scaled = scale->forward_async({model->forward(x), 0.5}).wait();
    const at::Tensor loss = scaled.toTupleRef().elements()[0].toTensor().square().mean();
    loss.backward();
    optimizer.step();
    std::cout << "figure " << loss.item<double>() << '\n';
  }
  optimizer.close();
  model->eval();
  std::cout << "figure " << model->forward(x).sum().item<double>() << "\nfigure "
            << layer.ptr()->gradients().at("1.bias").sum().item<double>() << '\n';
  try {
    scale->forward_async({x, "no number"}).wait();
  } catch (const shardstep::RemoteError& error) {
    std::cout << error.what() << '\n';
  }
}

}  // namespace

void run_remote_end(const std::string& end) { end == "serve" ? serve_both() : call_both(); }
