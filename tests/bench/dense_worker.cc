// contender.py's "shardstep" on a chain of layers, in C++: bench-dense LAYERS WIDTH WARM_UP STEPS.

#include <fstream>
#include <iostream>

#include <torch/nn.h>
#include <torch/optim.h>
#include <torch/utils.h>

#include "common/base/clock.h"
#include "shardstep/distributed_optimizer.h"

int main(int argc, char** argv) {
  constexpr int64_t kBatch = 8;
  if (argc != 5) return 64;
  const int64_t layers = std::stol(argv[1]);
  const int64_t width = std::stol(argv[2]);
  const int64_t warm_up = std::stol(argv[3]);
  const int64_t steps = std::stol(argv[4]);

  torch::manual_seed(0);
  torch::nn::Sequential model;
  for (int64_t i = 0; i < layers; ++i) {
    model->push_back(torch::nn::Linear(width, width));
    model->push_back(torch::nn::ReLU());
  }
  shardstep::DistributedOptimizer optimizer(*model, torch::optim::Adam(model->parameters()));
  torch::manual_seed(1 + shardstep::rank());
  for (int64_t step = 0; step < warm_up + steps; ++step) {
    const auto began = shardstep::Clock::now();
    optimizer.zero_grad();
    torch::mse_loss(model->forward(torch::randn({kBatch, width})), torch::randn({kBatch, width}))
        .backward();
    optimizer.step();
    if (step >= warm_up && optimizer.job().rank() == 0) {
      std::cout << "step_seconds " << shardstep::seconds(shardstep::Clock::now() - began) << '\n';
    }
  }
  optimizer.close();
  std::cout << std::ifstream("/proc/self/status").rdbuf();  // For its peak memory.
}
