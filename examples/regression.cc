// Fits a small network to y = sin(3x), each worker on its own samples.
//
//     build/bin/shardstep run --servers 1 --workers 2 -- build/bin/example-regression

#include <cmath>
#include <iostream>

#include <shardstep/distributed_optimizer.h>
#include <torch/torch.h>

int main() try {
  namespace nn = torch::nn;
  torch::manual_seed(shardstep::rank());
  nn::Sequential model(nn::Linear(1, 64), nn::Tanh(), nn::Linear(64, 1));

  // Every worker starts from rank 0's weights, whatever its own seed gave it.
  shardstep::DistributedOptimizer optimizer(*model, torch::optim::Adam(model->parameters(), 0.02));

  shardstep::Job& job = optimizer.job();
  while (job.step() < 500) {
    // A function of the step, so that a resumed run goes on with the schedule.
    optimizer.param_groups()[0].options().set_lr(0.02 * std::pow(0.3, job.step() / 200));
    const torch::Tensor x = torch::rand({32, 1}) * 2 - 1;
    optimizer.zero_grad();
    const torch::Tensor loss = torch::mse_loss(model->forward(x), torch::sin(3 * x));
    loss.backward();
    optimizer.clip_grad_norm_(1.0);
    optimizer.step();
    if (job.rank() == 0 && job.step() % 100 == 0) {
      std::cout << "step " << job.step() << " loss " << loss.item<double>() << '\n' << std::flush;
    }
  }
  optimizer.close();
  std::cout << "weight digest: " << job.digest() << '\n';
  return 0;
} catch (const shardstep::Error& error) {
  std::cerr << error.what() << '\n';
  return error.exit_code();
}
