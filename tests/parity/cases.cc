// The cases of cases.py that LibTorch can express. `parity-worker --list` names them, and
// `parity-worker FOLDER` runs them all from FOLDER/given-RANK into FOLDER/CASE-RANK.

#include <iostream>
#include <sstream>

#include <ATen/autocast_mode.h>
#include <torch/nn/utils.h>
#include <torch/serialize.h>

#include "shardstep/grad_scaler.h"
#include "tests/parity/run.h"

namespace shardstep::parity {
namespace {

namespace optim = torch::optim;

constexpr int kSteps = 20;
constexpr int kLong = 50;

optim::SGD sgd(Tensors parameters) {
  return optim::SGD(std::move(parameters),
                    optim::SGDOptions(0.05).momentum(0.9).weight_decay(0.01));
}

optim::Adam adam(Tensors parameters) {
  return optim::Adam(std::move(parameters), optim::AdamOptions(1e-3).weight_decay(0.01));
}

bool in_body(const std::string& name, const at::Tensor& /*unused*/) {
  return !name.starts_with("head");
}

template <typename Stock, typename StockOptions>
auto with_optimizer(const StockOptions& options) {
  return [options](Run& run) { run.train(run.start(Stock(run.parameters(), options)), 0, kLong); };
}

/// Runs `body(optimizer, step)` between zero_grad() and step().
template <typename Body>
auto with_loop(Body body) {
  return [body](Run& run) {
    auto& optimizer = run.start(sgd(run.parameters()));
    for (int step = 0; step < kSteps; ++step) {
      optimizer.zero_grad();
      body(run, optimizer, step);
      optimizer.step();
    }
  };
}

void parameter_groups(Run& run) {
  const auto options = optim::SGDOptions(0.05).momentum(0.5).dampening(0.1);
  optim::SGD stock(run.parameters([](auto&, auto& p) { return p.dim() > 1; }), options);
  stock.add_param_group(run.parameters([](auto&, auto& p) { return p.dim() <= 1; }));
  dynamic_cast<optim::SGDOptions&>(stock.param_groups()[1].options()).lr(0.01).momentum(0);
  run.train(run.start(std::move(stock)), 0, kSteps);
}

void added_parameter_group(Run& run) {
  auto& optimizer = run.start(adam(run.parameters(in_body)));
  run.train(optimizer, 0, 10, [&] { run.model->zero_grad(); });
  optimizer.add_param_group(run.model->head->parameters());
  optimizer.param_groups()[1].options().set_lr(2e-3);
  run.train(optimizer, 10, kSteps);
}

void closure(Run& run) {
  auto& optimizer = run.start(sgd(run.parameters()));
  for (int step = 0; step < kSteps; ++step) {
    optimizer.step([&] {
      optimizer.zero_grad();
      at::Tensor loss = run.loss(step);
      loss.backward();
      return loss;
    });
  }
}

void alternating_like_a_gan(Run& run) {
  const std::array optimizers = {&run.start(sgd(run.parameters(in_body))),
                                 &run.start(sgd(run.model->head->parameters()))};
  for (int turn = 0; turn < 2 * kSteps; ++turn) {
    run.model->zero_grad(/*set_to_none=*/turn / 2 % 2 == 0);
    run.loss(turn).backward();
    optimizers.at(turn % 2)->step();
  }
}

/// LibTorch's StepLR decays one call later than Python's, whose constructor makes the first.
optim::StepLR step_lr(DistributedOptimizer& optimizer, unsigned step_size, double gamma) {
  optim::StepLR scheduler(optimizer, step_size, gamma);
  scheduler.step();
  return scheduler;
}

void step_scheduler(Run& run) {
  auto& optimizer = run.start(sgd(run.parameters()));
  auto scheduler = step_lr(optimizer, 5, 0.5);
  run.train(optimizer, 0, kSteps, [&] { scheduler.step(); });
}

void reloaded_state(Run& run) {
  auto& optimizer = run.start(adam(run.parameters()));
  auto scheduler = step_lr(optimizer, 4, 0.7);
  run.train(optimizer, 0, 5, [&] { scheduler.step(); });
  std::stringstream file;
  torch::save(optimizer, file);
  run.train(optimizer, 5, 10, [&] { scheduler.step(); });
  torch::load(optimizer, file);
  run.train(optimizer, 10, kSteps, [&] { scheduler.step(); });
}

void pushed_weights(Run& run) {
  auto& optimizer = run.start(sgd(run.parameters()));
  run.train(optimizer, 0, 10);
  run.model->head->weight.detach().mul_(0.5 + rank());
  optimizer.job().push_weights();
  run.train(optimizer, 10, kSteps);
}

void unfrozen_later(Run& run) {
  for (auto& parameter : run.model->inner->parameters()) parameter.requires_grad_(false);
  auto& optimizer = run.start(adam(run.parameters()));
  run.train(optimizer, 0, 10);
  for (auto& parameter : run.model->inner->parameters()) parameter.requires_grad_(true);
  run.train(optimizer, 10, kSteps);
}

void unused_on_some_ranks_or_all(Run& run) {
  auto& optimizer = run.start(adam(run.parameters()));
  for (int step = 0; step < kSteps; ++step) {
    optimizer.zero_grad();
    run.loss(step, step % (world_size() + 1) == rank()).backward();
    optimizer.step();
  }
}

void uneven_inputs(Run& run) {
  run.reset_model(/*counts_positives=*/false);
  run.model->norm->eval();
  auto& optimizer = run.start(sgd(run.parameters()));
  run.train(optimizer, 0, kSteps - 6 * rank());
  optimizer.job().join();
}

void weighted_by_samples(Run& run) {
  auto& optimizer = run.start(sgd(run.parameters()));
  for (int step = 0; step < kSteps; ++step) {
    const int count = 2 + (step + 3 * rank()) % 7;
    optimizer.zero_grad();
    const at::Tensor outputs = run.model->forward(run.inputs(step).slice(0, 0, count));
    (outputs - run.targets(step).slice(0, 0, count)).square().mean(1).sum().backward();
    optimizer.step(count);
  }
}

auto accumulate(bool hold) {
  return with_loop([hold](Run& run, DistributedOptimizer& optimizer, int step) {
    for (int part = 0; part < 3; ++part) {
      const auto held = hold && part < 2 ? optimizer.no_sync() : nullptr;
      (run.loss(3 * step + part) / 3).backward();
    }
  });
}

auto never_zero(bool clip) {
  return [clip](Run& run) {
    auto& optimizer = run.start(optim::SGD(run.parameters(), 0.01));
    for (int step = 0; step < kSteps; ++step) {
      run.loss(step).backward();
      if (clip) optimizer.clip_grad_norm_(1.0);
      optimizer.step();
    }
  };
}

void two_forwards(Run& run, DistributedOptimizer& /*unused*/, int step) {
  const at::Tensor first = run.loss(2 * step);
  ((first + run.loss(2 * step + 1)) / 2).backward();
}

void channels_last(Run& run) {
  at::Tensor& weight = run.model->conv->weight;
  weight.set_data(weight.contiguous(at::MemoryFormat::ChannelsLast));
  run.train(run.start(adam(run.parameters())), 0, kSteps);
}

auto low_precision(at::ScalarType dtype) {
  return [dtype](Run& run) {
    // Module::to() would convert the integer buffers too.
    for (const Tensors& tensors : {run.parameters(), run.model->buffers()}) {
      for (const at::Tensor& tensor : tensors) {
        if (tensor.is_floating_point()) tensor.set_data(tensor.to(dtype));
      }
    }
    run.train(run.start(sgd(run.parameters())), 0, kSteps);
  };
}

void autocast(Run& run, DistributedOptimizer& /*unused*/, int step) {
  at::autocast::set_autocast_enabled(at::kCPU, true);
  const at::Tensor loss = run.loss(step);
  at::autocast::set_autocast_enabled(at::kCPU, false);
  at::autocast::clear_cache();
  loss.backward();
}

void clipping(Run& run) {
  auto& optimizer = run.start(sgd(run.parameters()));
  const at::Tensor norms = run.observed["norms"] = torch::zeros({kSteps});
  for (int step = 0; step < kSteps; ++step) {
    optimizer.zero_grad();
    run.loss(step).backward();
    optimizer.clip_grad_norm_(0.8);
    optimizer.step();
    norms[step] = optimizer.job().grad_norm().value_or(-1);
  }
}

void stock_tool_after_averaging(Run& run, DistributedOptimizer& optimizer, int step) {
  run.loss(step, rank() == 1).backward();
  optimizer.average_gradients();
  torch::nn::utils::clip_grad_value_(run.parameters(), 0.02);
}

void grad_scaler_and_clipping(Run& run) {
  auto& optimizer = run.start(sgd(run.parameters()));
  GradScaler scaler(1024, 2, 0.5, 4);
  const at::Tensor scales = run.observed["scales"] = torch::zeros({kSteps});
  for (int step = 0; step < kSteps; ++step) {
    optimizer.zero_grad();
    const bool overflows = (step == 3 || step == 11) && rank() == world_size() - 1;
    scaler.scale(run.loss(step) * (overflows ? 1e38 : 1)).backward();
    scaler.unscale_(optimizer);
    optimizer.clip_grad_norm_(0.8);
    scaler.step(optimizer);
    scaler.update();
    scales[step] = scaler.get_scale();
  }
}

std::map<std::string, std::function<void(Run&)>> all_cases() {
  return {
      {"sgd_nesterov",
       with_optimizer<optim::SGD>(optim::SGDOptions(0.02).momentum(0.9).nesterov(true))},
      {"adam_with_l2", with_optimizer<optim::Adam>(optim::AdamOptions(1e-3).weight_decay(0.01))},
      {"adamw_amsgrad", with_optimizer<optim::AdamW>(optim::AdamWOptions(1e-3).amsgrad(true))},
      {"adagrad", with_optimizer<optim::Adagrad>(
                      optim::AdagradOptions(0.02).lr_decay(0.01).initial_accumulator_value(0.1))},
      {"rmsprop", with_optimizer<optim::RMSprop>(
                      optim::RMSpropOptions(1e-4).eps(1e-2).momentum(0.5).centered(true))},
      {"parameter_groups", parameter_groups},
      {"added_parameter_group", added_parameter_group},
      {"closure", closure},
      {"alternating_like_a_gan", alternating_like_a_gan},
      {"step_scheduler", step_scheduler},
      {"reloaded_state", reloaded_state},
      {"pushed_weights", pushed_weights},
      {"unfrozen_later", unfrozen_later},
      {"unused_on_some_ranks_or_all", unused_on_some_ranks_or_all},
      {"uneven_inputs", uneven_inputs},
      {"weighted_by_samples", weighted_by_samples},
      {"accumulation", accumulate(false)},
      {"accumulation_with_no_sync", accumulate(true)},
      {"never_zeroed", never_zero(false)},
      {"never_zeroed_and_clipped", never_zero(true)},
      {"two_forwards_one_backward", with_loop(two_forwards)},
      {"channels_last", channels_last},
      {"bfloat16_parameters", low_precision(at::kBFloat16)},
      {"float16_parameters", low_precision(at::kHalf)},
      {"autocast", with_loop(autocast)},
      {"clipping", clipping},
      {"stock_tool_after_averaging", with_loop(stock_tool_after_averaging)},
      {"grad_scaler_and_clipping", grad_scaler_and_clipping},
  };
}

void run_all(const std::filesystem::path& folder) {
  const std::string suffix = "-" + std::to_string(rank());
  for (const auto& [name, train] : all_cases()) {
    const auto run_with = [&, &train = train](Options options, const std::string& file) {
      Run run(load_tensors(folder / ("given" + suffix)), std::move(options));
      train(run);
      save_tensors(folder / file, run.finish());
    };
    run_with({.name = name}, name + suffix);
    if (rank() == 0) run_with({.name = name + "-alone", .world_size = 1}, name + "-alone");
  }
}

}  // namespace
}  // namespace shardstep::parity

int main(int argc, char** argv) {
  if (argc != 2) return 64;
  if (std::string_view(argv[1]) != "--list") {
    shardstep::parity::run_all(argv[1]);
    return 0;
  }
  for (const auto& [name, train] : shardstep::parity::all_cases()) std::cout << name << '\n';
}
