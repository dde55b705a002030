// The part of WorkerCore that takes gradients and steps with them.

#include <algorithm>
#include <cmath>

#include <fmt/format.h>

#include "common/base/text.h"
#include "worker/core/model/job_checks.h"
#include "worker/core/modes/replicated_step_mode.h"
#include "worker/core/worker_core.h"

namespace shardstep {

// ---- Between steps ----

void WorkerCore::before_gradient(uint32_t tensor, const TensorView& gradient) {
  const auto lock = enter_quietly();
  if (!lock || steps_here()) return;
  if (gradient) check_gradient(worker_.spec.tensors.at(tensor), gradient, worker_.device);
  if (!worker_.pusher.before_gradient(tensor, gradient)) return;
  // The script has given up a batch through the model's zero_grad().
  requests_ = {};
  discards_.on_cleared(tensor);
  worker_.rows.forget_earlier_gradients();
}

void WorkerCore::on_gradient(uint32_t tensor, TensorView gradient) {
  const auto lock = enter_quietly();
  if (!lock || !gradient || local_ != nullptr) return;
  check_gradient(worker_.spec.tensors.at(tensor), gradient, worker_.device);
  note_backward(tensor);
  if (replicated_ != nullptr)
    return replicated_->averager().on_gradient(tensor, std::move(gradient), holding_);
  worker_.pusher.on_gradient(tensor, std::move(gradient), holding_ || !step_mode_->pushes_early(),
                             step());
}

void WorkerCore::on_row_gradient(uint32_t table, RowGradient gradient) {
  const auto lock = enter_quietly();
  if (!lock) return;
  note_backward(table);
  worker_.rows.add_gradient(table, std::move(gradient));
}

void WorkerCore::on_sparse_gradient(uint32_t tensor, int64_t version) {
  const auto lock = enter_quietly();
  if (!lock || local_ != nullptr) return;
  note_backward(tensor);
  worker_.rows.fingerprint(tensor, version);
}

void WorkerCore::forget_row_gradients(uint32_t table) {
  const auto lock = enter_quietly();
  if (!lock) return;
  worker_.rows.forget_gradients(table);
  discards_.on_cleared(table);
}

bool WorkerCore::has_run_backward() {
  const auto lock = lock_in_parent();
  return requests_.has_run_backward;
}

void WorkerCore::disown_resumption() {
  const auto lock = enter();
  worker_.script.disown_resumption();
}

void WorkerCore::on_group_added() {
  const auto lock = enter_quietly();
  if (!lock) return;
  worker_.script.on_group_added();
  if (replicated_ != nullptr) worker_.guard.claim(worker_.values(), worker_.groups());
}

void WorkerCore::note_backward(uint32_t tensor) {
  if (!holding_) discards_.on_backward(tensor);
  requests_.has_run_backward = true;
  requests_.averaged = false;
  requests_.overflowed = -1;
  requests_.backward_came_after = requests_.max_norm || requests_.loss_scale;
}

void WorkerCore::forget_gradients(bool set_to_none) {
  if (is_forked()) return;
  const std::lock_guard lock(mutex_);
  reset_gradients(set_to_none);
}

void WorkerCore::reset_gradients(bool set_to_none) {
  worker_.remotes.zero_gradients(set_to_none);
  worker_.pusher.forget();
  worker_.rows.forget_gradients();
  discards_.on_all_cleared();
  if (replicated_ != nullptr) replicated_->averager().forget();
  requests_ = {};
}

void WorkerCore::clip(double max_norm) {
  const auto lock = enter();
  if (std::isnan(max_norm) || max_norm < 0) {
    throw UsageError(fmt::format("max_norm is {}, and it must be 0 or more.", max_norm));
  }
  requests_.max_norm = std::min(max_norm, requests_.max_norm.value_or(max_norm));
}

void WorkerCore::unscale(double loss_scale) {
  const auto lock = enter();
  if (!std::isnormal(static_cast<float>(loss_scale))) {
    throw UsageError(fmt::format(
        "the loss scale is {}. The gradients have overflowed at every scale.", loss_scale));
  }
  if (steps_here()) settle_gradients(false, std::nullopt);
  // Once .grad holds the average, the script may look at it or edit it, so it is done for real.
  if (requests_.averaged) worker_.model.scale_gradients(1 / loss_scale);
  requests_.loss_scale = requests_.averaged ? 1 : loss_scale;
  if (steps_here() && !std::isfinite(worker_.model.gradient_norm())) requests_.overflowed = 0;
}

void WorkerCore::read_rows(uint32_t table, std::span<const int64_t> ids, float* out) {
  const auto lock = enter();
  worker_.rows.read(*worker_.sessions, table, ids, out);
}

void WorkerCore::fetch_rows(WantedRows wanted) {
  const auto lock = enter();
  worker_.rows.fetch(*worker_.sessions, std::move(wanted));
}

void WorkerCore::prefetch_rows(WantedRows wanted) {
  const auto lock = enter();
  worker_.rows.prefetch(std::move(wanted));
}

// ---- Steps ----

bool WorkerCore::take_step(std::optional<int64_t> samples) {
  const auto lock = enter();
  if (loop_ != nullptr) loop_->check_step();
  step_mode_->prepare_step();
  ParameterGroups groups = worker_.groups();
  StepGradient gradient{.values = worker_.unedited_values(groups),
                        .overflow_is_expected = requests_.loss_scale.has_value()};
  if (TensorFingerprint::is_thorough(step()))
    worker_.guard.warn_of_frozen_edits(gradient.values, groups, worker_.referee());
  worker_.script.end_resumption(groups);
  commit_gradients(Operation::Step, worker_.model.gradients(), samples, gradient);
  msg::Commit& commit = gradient.commit;
  describe_step(commit);
  share_resized_buffers(commit);
  commit.report = std::make_unique<msg::Report>(worker_.script.report(groups, step()));
  commit.groups = std::move(groups.settings);
  commit.group_of = std::move(groups.of_tensor);
  worker_.remotes.push(commit, step());
  commit.max_norm = requests_.max_norm.value_or(-1);
  // A scaler must back off even if clipping by value has hidden the overflow.
  if (requests_.loss_scale && commit.non_finite < 0) commit.non_finite = requests_.overflowed;

  // Clipping and a scaler need the outcome at once, and state that is withheld may be asked for.
  const bool stays_open = worker_.overlaps && !requests_.max_norm && !requests_.loss_scale &&
                          !commit.report->withheld && commit.resized_buffers.empty();
  requests_ = {};
  discards_.reset();
  float clip_factor = 1;
  if (stays_open) {
    pending_step_ = std::make_unique<PendingStep>(worker_, std::move(gradient));
  } else {
    clip_factor = step_mode_->step(std::move(gradient));
  }
  if (loop_ != nullptr) loop_->on_stepped();
  worker_.pusher.forget();
  worker_.rows.forget_gradients();
  // Stock clipping shrinks .grad itself, which shows in a loop that does not zero it.
  if (clip_factor < 1) worker_.model.scale_gradients(clip_factor);
  return stays_open;
}

void WorkerCore::average_gradients(std::optional<int64_t> samples) {
  const auto lock = enter();
  require_whole("average_gradients()");
  if (!worker_.rows.nothing().empty()) {
    throw UsageError(
        "average_gradients() cannot average sparse gradients. Use clip_grad_norm_(), or "
        "sparse=False.");
  }
  if (requests_.max_norm) {
    throw UsageError("call average_gradients() before clip_grad_norm_(), not after it.");
  }
  if (replicated_ != nullptr)
    return settle_gradients(!requests_.has_run_backward && !requests_.averaged, samples);
  std::vector<TensorView> gradients = worker_.model.gradients();
  StepGradient own;
  commit_gradients(Operation::Average, gradients, samples, own);
  discards_.reset();
  worker_.run_round(std::move(own.commit), {}, [&](const IncomingChunk& chunk) {
    for (const Segment& segment : worker_.packer->changed_segments(chunk)) {
      if (!all_finite({chunk.payload.at<float>(segment.offset), segment.count})) {
        requests_.overflowed = static_cast<int32_t>(segment.tensor);
      }
      TensorView& gradient = gradients[segment.tensor];
      if (gradient) continue;
      gradient = worker_.model.create_gradient(segment.tensor);
      check_gradient(worker_.spec.tensors[segment.tensor], gradient, worker_.device);
    }
    worker_.packer->unpack(chunk, gradients);
  });
  worker_.pusher.on_outcome(true);
  worker_.pusher.forget();
  requests_.averaged = true;
  if (requests_.loss_scale) requests_.loss_scale = 1;
}

void WorkerCore::check_requests(std::optional<int64_t> samples) const {
  if (samples.value_or(0) < 0) {
    throw UsageError(fmt::format("samples is {}, and it must be 0 or more.", samples.value_or(0)));
  }
  if (requests_.backward_came_after) {
    throw UsageError(
        "backward ran after clip_grad_norm_() or unscale_(), which act on the whole averaged "
        "gradient at the step. Call them once, after the last backward. With "
        "step_on=\"workers\", torch's own clipping and GradScaler work as under DDP.");
  }
}

void WorkerCore::commit_gradients(Operation operation, std::span<const TensorView> gradients,
                                  std::optional<int64_t> samples, StepGradient& gradient) {
  check_requests(samples);
  for (size_t i = 0; i < gradients.size(); ++i) {
    if (!gradients[i]) continue;
    check_gradient(worker_.spec.tensors.at(i), gradients[i], worker_.device);
    if (worker_.spec.optimizer == OptimizerKind::SparseAdam) {
      throw UsageError(quote(worker_.spec.tensors[i].name) +
                       " has a dense gradient, which SparseAdam cannot apply.");
    }
  }
  msg::Commit& commit = gradient.commit = worker_.new_commit(operation);
  commit.averaged = requests_.averaged;
  commit.samples = samples.value_or(-1);
  commit.loss_scale = requests_.loss_scale.value_or(1);
  // What an attempt that threw has packed may be gone.
  if (!step_mode_->pushes_early()) worker_.pusher.start_round();
  const std::vector<uint32_t> changed = worker_.pusher.complete(gradients, commit);
  gradient.rows = worker_.rows.pack_gradients(worker_.model, commit);
  if (!is_open(worker_.spec)) discards_.describe(changed, commit);
}

// A fixed job's step returns those of its first rank. An open job has them as a state.
void WorkerCore::share_resized_buffers(msg::Commit& commit) {
  std::string packed = worker_.model.pack_resized_buffers();
  // A commit has them twice: as they are, and in its report as the last step left them.
  if (const size_t limit = limits::kStateBytes / worker_.spec.world_size / 2;
      packed.size() > limit) {
    throw UsageError(fmt::format(
        "the buffers that have changed size take {}, and may have {}. Run one forward pass before "
        "making the optimizer, or turn broadcast_buffers off.",
        format_bytes(packed.size()), format_bytes(limit)));
  }
  if (is_open(worker_.spec)) {
    worker_.script.keep(ScriptState::kResizedBuffers, std::move(packed));
  } else {
    commit.resized_buffers = std::move(packed);
  }
}

}  // namespace shardstep
