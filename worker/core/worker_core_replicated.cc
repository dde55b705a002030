// The part of WorkerCore that is for an optimizer on the workers: step_on="workers" or local steps.

#include <cmath>

#include <fmt/format.h>

#include "worker/core/modes/local_step_mode.h"
#include "worker/core/modes/replicated_step_mode.h"
#include "worker/core/worker_core.h"

namespace shardstep {

bool choose_workers(const Options& options, const std::string& unknown_optimizer) {
  const Settings settings(options);
  if (settings.mode == Mode::Local && settings.steps_on_workers == false)
    throw UsageError("with mode=\"local\" the optimizer runs on the workers. Leave step_on out.");
  if (settings.mode == Mode::Local) return true;
  if (unknown_optimizer.empty() && settings.steps_on_workers != true) return false;
  if (!unknown_optimizer.empty() &&
      (settings.mode != Mode::Sync || settings.steps_on_workers == false)) {
    throw UsageError(fmt::format(
        "the servers cannot run {}. They have SGD, Adam, AdamW, Adagrad, RMSprop and SparseAdam, "
        "and no subclass. {}",
        unknown_optimizer,
        settings.mode == Mode::Sync
            ? "Pass step_on=\"workers\", or leave step_on out."
            : fmt::format(
                  "Any other needs step_on=\"workers\", which a job that is {} cannot have.",
                  mode_name(settings.mode))));
  }
  if (!settings.steps_on_workers && settings.rank == 0) {
    say(fmt::format("the servers do not have {}, so it runs with step_on=\"workers\".",
                    unknown_optimizer));
  }
  if (settings.bf16_weights && !settings.bf16_gradients && settings.rank == 0) {
    say("warning: no weights travel when the workers step, so wire=\"bf16-weights\" changes "
        "nothing. \"bf16\" halves the gradients.");
  }
  return true;
}

void WorkerCore::send_gradients() {
  if (const auto lock = enter_quietly(); lock && !is_local()) replicated_->averager().send_rest();
}

void WorkerCore::receive_gradients() {
  if (const auto lock = enter_quietly(); lock && !is_local()) replicated_->averager().finish();
}

void WorkerCore::begin_local_step() {
  const auto lock = enter();
  if (is_local()) return;
  loop().check_step();
  const ParameterGroups groups = worker_.groups();
  worker_.require_same_parameters();
  worker_.script.end_resumption(groups);
  step_mode_->prepare_step();
}

void WorkerCore::settle_gradients(bool all, std::optional<int64_t> samples) {
  check_requests(samples);
  if (!is_local()) replicated_->averager().settle(all);
  requests_.averaged = true;
  if (!samples) return;
  const int64_t total =
      is_local() ? *samples : replicated_->sum_over_ranks("step(samples=)", *samples);
  const int ranks = is_local() ? 1 : world_size();
  requests_.has_no_samples = total == 0;
  worker_.model.scale_gradients(total == 0 ? 0 : ranks / static_cast<double>(total));
}

bool WorkerCore::prepare_gradients(std::optional<int64_t> samples) {
  const auto lock = enter();
  settle_gradients(false, samples);
  const Requests requests = std::exchange(requests_, {});
  const bool is_skipped = requests.has_no_samples || requests.overflowed >= 0;
  local_norm_ = !requests.max_norm ? -1 : is_skipped ? INFINITY : worker_.model.gradient_norm();
  if (requests.max_norm && !is_skipped) {
    // The formula of torch.nn.utils.clip_grad_norm_.
    const double factor = *requests.max_norm / (local_norm_ + 1e-6);
    if (!(factor >= 1)) worker_.model.scale_gradients(factor);
  }
  return !is_skipped;
}

void WorkerCore::set_island_size(uint32_t ranks) {
  const auto lock = enter();
  if (is_local()) local_->set_batches_per_step(ranks);
}

void WorkerCore::end_local_step(bool skipped) {
  const auto lock = enter();
  StepGradient step_end{.commit = worker_.new_commit(Operation::Step),
                        .overflow_is_expected = true};
  msg::Commit& commit = step_end.commit;
  describe_step(commit);
  if (!is_local()) {
    ParameterGroups groups = worker_.groups();
    step_end.values = worker_.values();
    worker_.guard.claim(step_end.values, groups);
    share_resized_buffers(commit);
    commit.report = std::make_unique<msg::Report>(worker_.script.report(groups, step()));
    commit.groups = std::move(groups.settings);
    commit.group_of = std::move(groups.of_tensor);
  }
  if (skipped) commit.non_finite = 0;  // Which tensor is not known, and is shown nowhere.
  requests_ = {};
  step_mode_->step(std::move(step_end));
  if (loop_ != nullptr) loop_->on_stepped();
  worker_.grad_norm = std::exchange(local_norm_, -1);
}

}  // namespace shardstep
