// modes-worker STEPS OUT: trains a model with tables through the C++ front end, in whichever kind
// of job the environment asks for. test_cpp_modes.py has the same model in Python.
// modes-worker lion|lbfgs|adamw STEPS OUT: trains a layer with that optimizer.
// modes-worker serve|call: one end of some remote modules. They share a program to save build time.

#include <iostream>

#include <shardstep/distributed_optimizer.h>
#include <shardstep/grad_scaler.h>
#include <torch/nn/modules/embedding.h>
#include <torch/nn/modules/linear.h>
#include <torch/optim/adagrad.h>
#include <torch/optim/adamw.h>
#include <torch/optim/lbfgs.h>
#include <torch/optim/serialize.h>
#include <torch/optim/sgd.h>
#include <torch/utils.h>

#include "tests/remote/cpp_ends.h"
#include "worker/torch/safetensors_io.h"

namespace {

namespace nn = torch::nn;
constexpr int64_t kExamples = 64;

void initialize(const nn::Module& model) {
  const at::NoGradGuard no_grad;
  for (at::Tensor& parameter : model.parameters()) {
    parameter.copy_(at::arange(parameter.numel()).sin().view_as(parameter));
  }
}

struct Net : nn::Module {
  Net() { initialize(*this); }

  at::Tensor loss(const at::Tensor& ids) {
    const at::Tensor bags = at::stack({ids * -3, ids.remainder(5) * (int64_t{1} << 60U)}, 1);
    const at::Tensor hidden = table(ids - 30) + bag(bags) + sparse(ids.remainder(10));
    return at::mse_loss(head(at::dropout(hidden, 0.25, true)).flatten(), ids.cos());
  }

  shardstep::Embedding table = register_module("table", shardstep::Embedding("table", 4));
  shardstep::EmbeddingBag bag = register_module(
      "bag", shardstep::EmbeddingBag("bag", 4, shardstep::TableOptions{.optimizer = "sparse_adam"},
                                     "sum"));
  nn::Embedding sparse =
      register_module("sparse", nn::Embedding(nn::EmbeddingOptions(10, 4).sparse(true)));
  nn::Linear head = register_module("head", nn::Linear(4, 1));
};

/// Example i is the id i.
struct Ids {
  static std::optional<size_t> size() { return kExamples; }
  static at::Tensor get_batch(const std::vector<size_t>& indices) {
    return at::tensor(std::vector<int64_t>(indices.begin(), indices.end()));
  }
};

void train(int64_t steps, const std::string& out) {
  Net net;
  shardstep::DistributedOptimizer optimizer(net, torch::optim::Adagrad(net.parameters(), 0.05));
  shardstep::Job& job = optimizer.job();
  shardstep::GradScaler scaler(1024, 2, 0.5, 3);
  job.register_state("scaler", scaler);
  const auto step = [&](const at::Tensor& ids) {
    optimizer.zero_grad();
    scaler.scale(net.loss(ids)).backward();
    scaler.unscale_(optimizer);
    optimizer.clip_grad_norm_(1);
    scaler.step(optimizer);
    scaler.update();
  };

  if (std::getenv("SHARDSTEP_SLOTS") != nullptr) {
    Ids dataset;
    const auto advance = [&](bool skipped) { scaler.advance(skipped); };
    for (const at::Tensor& ids : job.loader(dataset, 8, steps, {.advance = advance})) step(ids);
  }
  const auto batch = [&](int64_t number) {
    return (at::arange(8) * (job.rank() + 2) + number).remainder(kExamples);
  };
  while (job.step() < steps) {
    torch::manual_seed(job.slot_seed(job.step(), job.rank()));
    optimizer.prefetch_rows({{net.table.get(), batch(job.step() + 1) - 30}});
    step(batch(job.step()));
  }

  const at::NoGradGuard no_grad;
  const at::Tensor all = at::arange(kExamples);
  optimizer.fetch_rows({{net.table.get(), all - 30}, {net.bag.get(), all * -3}});
  const shardstep::TensorMap results = {
      {"table", net.table(all - 30)},
      {"bag", net.bag(all * -3, all)},
      {"sparse", net.sparse->weight},
      {"head", net.head->weight},
      {"scale", at::tensor(static_cast<float>(scaler.get_scale()))}};
  optimizer.close();
  if (job.rank() == 0) shardstep::save_tensors(out, results);
}

/// An optimizer as a user would write one.
class Lion final : public torch::optim::Optimizer {
 public:
  explicit Lion(const std::vector<at::Tensor>& parameters)
      : Optimizer(parameters, std::make_unique<torch::optim::SGDOptions>(0.01)) {
    for (const at::Tensor& parameter : parameters) averages_.push_back(at::zeros_like(parameter));
  }

  at::Tensor step(LossClosure closure) override {
    at::Tensor loss = closure();
    const at::NoGradGuard no_grad;
    const torch::optim::OptimizerParamGroup& group = param_groups().front();
    for (size_t i = 0; i < averages_.size(); ++i) {
      const at::Tensor& parameter = group.params()[i];
      parameter.sub_(averages_[i].lerp(parameter.grad(), 0.1).sign(), group.options().get_lr());
      averages_[i].lerp_(parameter.grad(), 0.01);
    }
    return loss;
  }
  void save(torch::serialize::OutputArchive& archive) const override {
    torch::optim::serialize(archive, "averages", averages_);
  }
  void load(torch::serialize::InputArchive& archive) override {
    torch::optim::serialize(archive, "averages", averages_);
  }

 private:
  std::vector<at::Tensor> averages_;
};

template <typename Any>
void train_on_workers(int64_t steps, const std::string& out, const auto&... settings) {
  nn::Linear layer(4, 3);
  initialize(*layer);
  shardstep::DistributedOptimizer optimizer(*layer, Any(layer->parameters(), settings...));
  const shardstep::Job& job = optimizer.job();
  while (job.step() < steps) {
    optimizer.step([&] {
      optimizer.zero_grad();
      const at::Tensor inputs = (at::arange(32) * (job.rank() + 2)).cos().view({8, 4});
      layer(inputs).tanh().sub(0.5).square().mean().backward();
      return at::full({}, -static_cast<double>(job.step()));  // Every rank must see the same.
    });
  }
  optimizer.close();
  if (job.rank() == 0)
    shardstep::save_tensors(out, {{"weight", layer->weight}, {"bias", layer->bias}});
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc == 2) run_remote_end(argv[1]);
  if (argc == 3) train(std::stoll(argv[1]), argv[2]);
  if (argc == 4 && std::string_view(argv[1]) == "lion") {
    train_on_workers<Lion>(std::stoll(argv[2]), argv[3]);
  } else if (argc == 4 && std::string_view(argv[1]) == "adamw") {
    train_on_workers<torch::optim::AdamW>(std::stoll(argv[2]), argv[3], 0.01);
  } else if (argc == 4) {
    const auto settings = torch::optim::LBFGSOptions(0.1).max_iter(1).max_eval(2);
    train_on_workers<torch::optim::LBFGS>(std::stoll(argv[2]), argv[3], settings);
  }
  return argc >= 2 && argc <= 4 ? 0 : 1;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
