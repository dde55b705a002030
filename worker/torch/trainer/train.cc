// The training loop of shardstep-worker.

#include <cmath>
#include <csignal>
#include <numbers>
#include <set>

#include <c10/core/DeviceGuard.h>
#include <fmt/format.h>
#include <torch/optim.h>
#include <torch/utils.h>

#include "common/base/text.h"
#include "common/job/staleness.h"
#include "worker/core/job/data_order.h"
#include "worker/core/settings/settings.h"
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

DataOrder order_for(const Flags& flags, const Settings& settings, int64_t examples) {
  const uint32_t slots = settings.mode == Mode::Local ? settings.world_size : settings.slots;
  if (const int64_t taken = flags.batch_size * slots; examples < taken) {
    throw DataError(
        fmt::format("{} has {} training examples, and one step takes {}. Lower --batch-size.",
                    quote(flags.data), examples, taken));
  }
  return DataOrder({examples, flags.batch_size, slots, flags.seed});
}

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
    const AutocastGuard autocast(device, enabled);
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

/// One worker's training, in any kind of job.
class Run {
 public:
  Run(const Flags& flags, const Settings& settings, const Task& task)
      : flags_(flags),
        settings_(settings),
        task_(task),
        order_(order_for(flags, settings, task.train.inputs.size(0))),
        total_steps_(flags.steps > 0 ? flags.steps : flags.epochs * order_.steps_per_epoch()),
        eval_every_(flags.eval_every > 0 ? flags.eval_every : order_.steps_per_epoch()),
        // In an elastic job, whoever has a step's first slot speaks for it.
        reporter_(settings.rank == 0 || settings.mode == Mode::Elastic
                      ? std::make_unique<Reporter>(flags, total_steps_, order_.samples_per_step())
                      : nullptr),
        optimizer_(task.tensors, std::move(*make_optimizer(flags, task.tensors.parameters)),
                   flags.options),
        job_(optimizer_.job()) {}

  void train() {
    if (settings_.rank == 0 && job_.resumed()) {
      fmt::print("resuming at step {} of {}: batch {} of epoch {}\n", job_.step(), total_steps_,
                 job_.step() % order_.steps_per_epoch() + 1,
                 job_.step() / order_.steps_per_epoch() + 1);
    }
    if (reporter_) reporter_->start(job_.step());
    settings_.mode == Mode::Elastic ? take_slots() : take_steps();
    if (settings_.mode == Mode::Async) {
      job_.join();
      fmt::print("rank {} staleness: {}\n", job_.rank(), describe(job_.staleness()));
    }
    optimizer_.close();

    if (settings_.rank == 0 && !flags_.out.empty()) save_weights(flags_.out, task_.tensors);
    if (settings_.rank == 0) test();
    fmt::print("rank {} weight digest: {}\n", job_.rank(), job_.digest());
  }

 private:
  void take_steps() {
    const int slot = settings_.mode == Mode::Async ? 0 : job_.rank();
    while (job_.step() < total_steps_) {
      const int64_t step = job_.step();
      // As an elastic job seeds its slots, so a resumed run drops out the same units.
      torch::manual_seed(slot_seed(flags_.seed, step, job_.rank()));
      const double loss = take_step(step, slot);
      report(job_.step(), loss);
      if (job_.step() / eval_every_ > step / eval_every_ && job_.step() < total_steps_) test();
    }
  }

  void take_slots() {
    const auto test_if_due = [this, first = job_.step()](int64_t step) {
      if (step > first && step % eval_every_ == 0) test();
    };
    for (const Slot& slot : job_.slots(total_steps_, {.each_step = test_if_due})) {
      const double loss = take_step(slot.step, slot.slot);
      if (slot.slot == 0) report(slot.step + 1, loss);
    }
  }

  double take_step(int64_t step, int slot) {
    optimizer_.param_groups()[0].options().set_lr(learning_rate(flags_, step, total_steps_));
    const at::Tensor batch = at::tensor(order_.indices(step, slot));
    optimizer_.zero_grad();
    const at::Tensor loss = mean_loss(task_.forward(task_.train.inputs.index_select(0, batch)),
                                      task_.train.targets.index_select(0, batch));
    loss.backward();
    if (flags_.clip > 0) optimizer_.clip_grad_norm_(flags_.clip);
    optimizer_.step();
    checkpoint_if_wanted(job_);
    return loss.item<double>();
  }

  void report(int64_t steps, double loss) {
    if (!reporter_) return;
    reporter_->on_step(
        {steps, loss, optimizer_.param_groups()[0].options().get_lr(), job_.grad_norm()});
  }

  void test() {
    if (!reporter_ || !task_.test) return;
    const Time began = Clock::now();
    const Evaluation evaluation = evaluate(task_, *task_.test, flags_.batch_size);
    reporter_->on_evaluation(job_.step(), evaluation, Clock::now() - began);
  }

  const Flags& flags_;
  const Settings& settings_;
  const Task& task_;
  DataOrder order_;
  int64_t total_steps_;
  int64_t eval_every_;
  std::unique_ptr<Reporter> reporter_;
  DistributedOptimizer optimizer_;
  Job& job_;
};

}  // namespace

void train(const Flags& flags) {
  static_cast<void>(std::signal(SIGUSR1, [](int) { checkpoint_wanted = 1; }));
  const Settings settings(flags.options);
  const c10::Device device = choose_device(flags.device, settings.local_rank);
  torch::manual_seed(flags.seed);
  const c10::DeviceGuard on_device(device);
  const Task task = load_task(flags, device);
  Run run(flags, settings, task);
  fmt::print("rank {} of {} trains on {}\n", settings.rank, settings.world_size, device.str());
  run.train();
}

}  // namespace shardstep::trainer
