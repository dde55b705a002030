// The training loop of shardstep-worker.

#include <cmath>
#include <csignal>
#include <numbers>
#include <set>

#include <ATen/CPUGeneratorImpl.h>
#include <c10/core/DeviceGuard.h>
#include <fmt/format.h>
#include <torch/optim.h>
#include <torch/utils.h>

#include "common/rows.h"
#include "common/text.h"
#include "worker/core/settings.h"
#include "worker/torch/safetensors_io.h"
#include "worker/torch/trainer/device_choice.h"
#include "worker/torch/trainer/reporter.h"
#include "worker/torch/trainer/task.h"

namespace shardstep::trainer {
namespace {

namespace optim = torch::optim;

/// Set by SIGUSR1.
volatile std::sig_atomic_t checkpoint_wanted = 0;

std::unique_ptr<optim::Optimizer> make_optimizer(const Flags& flags, const NamedTensors& named) {
  std::vector<at::Tensor> parameters;
  std::set<const void*> seen;
  for (const auto& [name, tensor] : named) {
    if (seen.insert(tensor.unsafeGetTensorImpl()).second) parameters.push_back(tensor);
  }
  const auto make = [&]<typename Stock>(std::type_identity<Stock>, auto options) {
    if constexpr (requires { options.momentum(); }) {
      options.momentum(flags.momentum);
    } else if (flags.momentum != 0) {
      throw UsageError(
          fmt::format("--momentum does not apply to --optimizer {}.", flags.optimizer));
    }
    return std::make_unique<Stock>(parameters, options.weight_decay(flags.weight_decay));
  };
  using std::type_identity;
  const std::string& name = flags.optimizer;
  if (name == "sgd") return make(type_identity<optim::SGD>(), optim::SGDOptions(flags.lr));
  if (name == "adam") return make(type_identity<optim::Adam>(), optim::AdamOptions(flags.lr));
  if (name == "adamw") return make(type_identity<optim::AdamW>(), optim::AdamWOptions(flags.lr));
  if (name == "adagrad")
    return make(type_identity<optim::Adagrad>(), optim::AdagradOptions(flags.lr));
  return make(type_identity<optim::RMSprop>(), optim::RMSpropOptions(flags.lr));
}

double learning_rate(const Flags& flags, int64_t step, int64_t total_steps) {
  const auto ratio = [](int64_t a, int64_t b) {
    return static_cast<double>(a) / static_cast<double>(b);
  };
  if (step < flags.warmup) return flags.lr * ratio(step + 1, flags.warmup);
  if (flags.schedule == "constant") return flags.lr;
  const double progress = ratio(step - flags.warmup, total_steps - flags.warmup);
  return flags.lr * (1 + std::cos(std::numbers::pi * progress)) / 2;
}

/// Which examples a worker takes at a step. It is a function of the seed and the step alone. Each
/// epoch is a new shuffle, and leaves out the examples that would not fill a last step.
class DataOrder {
 public:
  DataOrder(const Flags& flags, const Settings& settings, int64_t examples)
      : flags_(flags),
        rank_(settings.rank),
        examples_(examples),
        samples_per_step_(flags.batch_size * settings.world_size) {
    if (examples < samples_per_step_) {
      throw DataError(
          fmt::format("{} has {} training examples, and one step takes {}. Lower --batch-size.",
                      quote(flags.data), examples, samples_per_step_));
    }
  }

  int64_t samples_per_step() const { return samples_per_step_; }
  int64_t steps_per_epoch() const { return examples_ / samples_per_step_; }

  at::Tensor indices(int64_t step) {
    if (const int64_t epoch = step / steps_per_epoch(); epoch != epoch_) {
      epoch_ = epoch;
      shuffle_ =
          at::randperm(examples_, at::detail::createCPUGenerator(flags_.seed * 1000003 + epoch));
    }
    const int64_t first = step % steps_per_epoch() * samples_per_step_ + rank_ * flags_.batch_size;
    return shuffle_.narrow(0, first, flags_.batch_size);
  }

 private:
  const Flags& flags_;
  int64_t rank_;
  int64_t examples_;
  int64_t samples_per_step_;
  int64_t epoch_ = -1;
  at::Tensor shuffle_;
};

at::Tensor mean_loss(const at::Tensor& outputs, const at::Tensor& host_targets) {
  const at::Tensor targets = host_targets.to(outputs.device());
  const bool classes = !targets.is_floating_point();
  if (outputs.dim() < (classes ? 2 : 1) ||
      outputs.numel() != targets.numel() * (classes ? outputs.size(-1) : 1)) {
    throw DataError(fmt::format(
        "outputs of shape {} do not fit {}", format_shape(outputs.sizes()),
        fmt::format(
            fmt::runtime(classes ? "integer targets of shape {}, which need a score for "
                                   "each class along the last dimension"
                                 : "floating targets of shape {}. Classes must be integers"),
            format_shape(targets.sizes()))));
  }
  const at::Tensor scores = outputs.to(at::kFloat);
  return classes ? at::cross_entropy_loss(scores.flatten(0, -2), targets.flatten().to(at::kLong))
                 : at::mse_loss(scores, targets.to(at::kFloat).reshape_as(scores));
}

Evaluation evaluate(const Task& task, const Examples& examples, int64_t batch_size) {
  const at::NoGradGuard no_grad;
  task.set_training(false);
  double loss = 0;
  double correct = 0;
  const bool classes = !examples.targets.is_floating_point();
  for (int64_t first = 0; first < examples.inputs.size(0); first += batch_size) {
    // On the host, where a class that is out of range is an error and no device assertion.
    const at::Tensor outputs =
        task.forward(examples.inputs.slice(0, first, first + batch_size)).cpu();
    const at::Tensor targets = examples.targets.slice(0, first, first + batch_size);
    loss += mean_loss(outputs, targets).item<double>() * static_cast<double>(targets.numel());
    if (classes) correct += outputs.argmax(-1).flatten().eq(targets.flatten()).sum().item<double>();
  }
  task.set_training(true);
  const auto count = static_cast<double>(examples.targets.numel());
  return {loss / count, classes ? std::optional(correct / count) : std::nullopt};
}

/// Tries the model on its data before any other process depends on this one.
void check_fit(const Flags& flags, const Task& task, const Examples& examples) {
  const auto misfit = [&](const std::string& why) {
    // TorchScript's errors end with their cause, after a stack trace.
    const std::string text = why.substr(0, why.find_last_not_of(".\n") + 1);
    return DataError(fmt::format("--model {} does not fit {}: {}.", quote(flags.model),
                                 quote(flags.data), text.substr(text.rfind('\n') + 1)));
  };
  try {
    Examples sample{examples.inputs.slice(0, 0, 2), examples.targets.slice(0, 0, 2)};
    evaluate(task, sample, 2);
    if (examples.targets.is_floating_point()) return;
    for (const at::Tensor& extreme : {examples.targets.min(), examples.targets.max()}) {
      sample.targets = at::empty_like(sample.targets).fill_(extreme);
      evaluate(task, sample, 2);
    }
  } catch (const c10::Error& error) {
    throw misfit(error.what_without_backtrace());
  } catch (const std::exception& error) {
    throw misfit(error.what());
  }
}

/// The data stays on the host, and each batch goes to the model's device.
Task load_task(const Flags& flags, c10::Device device) {
  const bool images = flags.model == "mlp" || flags.model == "cnn";
  Task task = images                 ? image_task(flags)
              : flags.model == "gpt" ? text_task(flags)
                                     : script_task(flags, device);
  for (const NamedTensors& tensors : {task.tensors.parameters, task.tensors.buffers()}) {
    for (const auto& [name, tensor] : tensors) tensor.set_data(tensor.detach().to(device));
  }
  task.forward = [forward = task.forward, device,
                  enabled = flags.autocast](const at::Tensor& inputs) {
    const Autocast autocast(device, enabled);
    return forward(inputs.to(device));
  };
  check_fit(flags, task, task.train);
  if (task.test) check_fit(flags, task, *task.test);
  return task;
}

void checkpoint_if_wanted(Job& job) {
  if (checkpoint_wanted == 0) return;
  checkpoint_wanted = 0;
  try {
    job.checkpoint();
    fmt::print("step {} is checkpointed\n", job.step());
  } catch (const DataError& error) {
    fmt::print(stderr, "{} Training goes on.\n", error.what());
  }
}

void save_weights(const std::string& path, const ModelTensors& model) {
  TensorMap tensors(model.parameters.begin(), model.parameters.end());
  for (auto& buffer : model.buffers()) tensors.insert(std::move(buffer));
  save_tensors(path, tensors);
  fmt::print("saved the weights to {}\n", printable(path));
}

}  // namespace

void train(const Flags& flags) {
  static_cast<void>(std::signal(SIGUSR1, [](int) { checkpoint_wanted = 1; }));
  const Settings settings(flags.options);
  torch::manual_seed(flags.seed);
  const c10::Device device = choose_device(flags.device, settings.local_rank);
  const c10::DeviceGuard on_device(device);
  const Task task = load_task(flags, device);
  DataOrder order(flags, settings, task.train.inputs.size(0));
  const int64_t total_steps =
      flags.steps > 0 ? flags.steps : flags.epochs * order.steps_per_epoch();
  const int64_t eval_every = flags.eval_every > 0 ? flags.eval_every : order.steps_per_epoch();
  std::optional<Reporter> reporter;
  if (settings.rank == 0) reporter.emplace(flags, total_steps, order.samples_per_step());

  DistributedOptimizer optimizer(
      task.tensors, std::move(*make_optimizer(flags, task.tensors.parameters)), flags.options);
  Job& job = optimizer.job();
  const auto test = [&] {
    if (!reporter || !task.test) return;
    const Time began = Clock::now();
    const Evaluation evaluation = evaluate(task, *task.test, flags.batch_size);
    reporter->on_evaluation(job.step(), evaluation, Clock::now() - began);
  };

  fmt::print("rank {} of {} trains on {}\n", job.rank(), job.world_size(), device.str());
  if (reporter && job.resumed()) {
    fmt::print("resuming at step {} of {}: batch {} of epoch {}\n", job.step(), total_steps,
               job.step() % order.steps_per_epoch() + 1, job.step() / order.steps_per_epoch() + 1);
  }
  if (reporter) reporter->start();
  while (job.step() < total_steps) {
    const double lr = learning_rate(flags, job.step(), total_steps);
    optimizer.param_groups()[0].options().set_lr(lr);
    const at::Tensor batch = order.indices(job.step());
    // Each rank drops out other units, and a resumed run the same as one that never stopped.
    torch::manual_seed(mix_bits(mix_bits(flags.seed) + job.step()) + job.rank());
    optimizer.zero_grad();
    const at::Tensor loss = mean_loss(task.forward(task.train.inputs.index_select(0, batch)),
                                      task.train.targets.index_select(0, batch));
    loss.backward();
    if (flags.clip > 0) optimizer.clip_grad_norm_(flags.clip);
    optimizer.step();
    if (reporter) reporter->on_step({job.step(), loss.item<double>(), lr, job.grad_norm()});
    if (job.step() % eval_every == 0 && job.step() < total_steps) test();
    checkpoint_if_wanted(job);
  }
  optimizer.close();

  if (reporter && !flags.out.empty()) save_weights(flags.out, task.tensors);
  test();
  fmt::print("rank {} weight digest: {}\n", job.rank(), job.digest());
}

}  // namespace shardstep::trainer
