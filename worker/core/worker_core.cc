#include "worker/core/worker_core.h"

#include <unistd.h>

#include <algorithm>
#include <cmath>

#include <fmt/format.h>

#include "common/base/text.h"
#include "worker/core/model/job_checks.h"
#include "worker/core/modes/async_step_mode.h"
#include "worker/core/modes/elastic_step_mode.h"
#include "worker/core/modes/fixed_step_mode.h"

namespace shardstep {
namespace {

std::unique_ptr<StepMode> make_step_mode(WorkerState& worker) {
  if (worker.spec.mode == Mode::Async) return std::make_unique<AsyncStepMode>(worker);
  if (worker.spec.mode == Mode::Elastic) return std::make_unique<ElasticStepMode>(worker);
  return std::make_unique<FixedStepMode>(worker);
}

}  // namespace

WorkerCore::WorkerCore(const Options& options, std::vector<TensorSpec> tensors,
                       OptimizerKind optimizer, ModelAdapter& model, Network& network)
    : process_(getpid()),
      worker_(options, std::move(tensors), optimizer, model, network),
      shares_buffers_(options.broadcast_buffers),
      discards_(worker_.spec.tensors.size()) {
  step_mode_ = make_step_mode(worker_);
  const uint64_t steps = worker_.session().start().progress->steps;
  if (steps > 0 && !worker_.settings.resume_is_given)
    worker_.guard.require_last_model(worker_.values(), worker_.groups(),
                                     static_cast<int64_t>(steps));
  worker_.registry.set_last_model(std::nullopt);
  start();
  warn_of_siblings();
}

void WorkerCore::start() {
  const auto begin = [this] {
    const msg::Started& started = worker_.session().start();
    resumed_ = started.origin == Origin::Resumed;
    is_new_ = !resumed_ && !started.joined;
    worker_.pusher.start_round();
    if (!is_new_) return take_up(started);
    if (started.origin == Origin::Imported && is_source()) {
      say(job_label(worker_.spec) + " starts from its imported weights.");
      // The file has no transient buffers.
      worker_.pull_weights([&](uint32_t tensor) { return worker_.spec.tensors[tensor].transient; });
    }
    worker_.set_weights(is_source());
  };
  while (!worker_.sessions->attempt_creation(begin)) {
  }
}

void WorkerCore::take_up(const msg::Started& started) {
  worker_.steps = static_cast<int64_t>(started.progress->steps);
  if (step() > 0 || !started.joined) {
    say(fmt::format("{}: rank {} {} step {}.", job_label(worker_.spec), rank(),
                    started.joined ? "joins the running job at" : "resumes from the checkpoint of",
                    step()));
  }
  if (resumed_ && !shares_buffers_ && rank() == 0) {
    say(job_label(worker_.spec) +
        ": with broadcast_buffers off, buffers are in no checkpoint, and start afresh.");
  }
  const std::vector<TensorView> values = worker_.values();
  for (size_t i = 0; i < values.size(); ++i) worker_.guard.accept(i, values[i], std::nullopt);
  step_mode_->begin(false);
}

// No error, since a script may well step one optimizer more often than another.
void WorkerCore::warn_of_siblings() {
  if (!resumed_ || rank() != 0) return;
  for (const auto& [job, its_step] : worker_.registry.siblings()) {
    if (its_step == step()) continue;
    say(fmt::format(
        "warning: {} resumes at step {}, and job {} of the same script is at step {}. Each "
        "optimizer has checkpoints of its own. If they step together, start the loop at the lower "
        "step, and skip an optimizer's step() while its job.step is ahead.",
        job_label(worker_.spec), step(), quote(job), its_step));
  }
}

WorkerCore::~WorkerCore() {
  drop();
  // A forked child has the sockets and streams but not their threads, and must leave all alone.
  if (!is_forked()) return;
  static_cast<void>(worker_.sessions.release());
  static_cast<void>(worker_.packer.release());
  static_cast<void>(step_mode_.release());
}

// ---- The way in ----

bool WorkerCore::is_forked() const { return getpid() != process_; }

std::unique_lock<CallMutex> WorkerCore::lock_in_parent() {
  if (is_forked()) {
    throw UsageError(
        "this optimizer was made in another process, before a fork. Make it inside the process "
        "that trains with it.");
  }
  return std::unique_lock(mutex_);
}

std::unique_lock<CallMutex> WorkerCore::enter() {
  auto lock = lock_in_parent();
  worker_.session().check_open();
  finish_pending_step();
  return lock;
}

std::unique_lock<CallMutex> WorkerCore::enter_quietly() {
  if (is_forked()) return {};
  std::unique_lock lock(mutex_);
  if (worker_.session().is_over()) return {};
  finish_pending_step();
  return lock;
}

void WorkerCore::finish_pending_step() {
  const std::unique_ptr<PendingStep> step = std::move(pending_step_);
  if (!step) return;
  worker_.model.stop_guarding();
  step->finish();
}

void WorkerCore::allow_overlap() {
  const auto lock = enter();
  require_whole("overlap");
  if (!worker_.rows.nothing().empty()) {
    throw UsageError("overlap is for dense parameters, and this model has sparse ones or tables.");
  }
  worker_.overlaps = true;
}

void WorkerCore::need(uint32_t tensor) {
  const auto lock = lock_in_parent();
  if (!pending_step_) return;
  worker_.session().check_open();
  pending_step_->need(tensor);
}

void WorkerCore::finish_step() { enter_quietly(); }

void WorkerCore::require_fixed(const char* call) const {
  if (!is_open(worker_.spec)) return;
  throw UsageError(fmt::format("{} needs every rank at once, and this job is {}.", call,
                               mode_name(worker_.spec.mode)));
}

void WorkerCore::require_whole(const char* call) const {
  require_fixed(call);
  worker_.remotes.refuse(call);
}

// ---- Looking on ----

std::optional<double> WorkerCore::grad_norm() const {
  const double norm = worker_.grad_norm;
  return norm < 0 ? std::nullopt : std::optional(norm);
}

std::string WorkerCore::digest() {
  const auto lock = lock_in_parent();
  finish_pending_step();
  std::vector<uint64_t> hashes;
  for (const TensorView& value : worker_.values()) {
    if (value) hashes.push_back(hash_all(worker_.packer->whole_on_host(value)));
  }
  return fmt::format(
      "{:016x}",
      hash_all({.data = hashes.data(), .dtype = DType::Int64, .elements = hashes.size()}));
}

std::map<int64_t, int64_t> WorkerCore::staleness() {
  const auto lock = lock_in_parent();
  const auto* async = dynamic_cast<const AsyncStepMode*>(step_mode_.get());
  return async == nullptr ? Staleness() : async->staleness();
}

// ---- Between steps ----

void WorkerCore::before_gradient(uint32_t tensor, const TensorView& gradient) {
  const auto lock = enter_quietly();
  if (!lock) return;
  if (gradient) check_gradient(worker_.spec.tensors.at(tensor), gradient, worker_.device);
  if (!worker_.pusher.before_gradient(tensor, gradient)) return;
  // The script has given up a batch through the model's zero_grad().
  requests_ = {};
  discards_.on_cleared(tensor);
  worker_.rows.forget_earlier_gradients();
}

void WorkerCore::on_gradient(uint32_t tensor, TensorView gradient) {
  const auto lock = enter_quietly();
  if (!lock || !gradient) return;
  check_gradient(worker_.spec.tensors.at(tensor), gradient, worker_.device);
  note_backward(tensor);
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
  if (!lock) return;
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

void WorkerCore::on_group_added() {
  if (const auto lock = enter_quietly()) worker_.script.on_group_added();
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
  worker_.remotes.zero_gradients(set_to_none);
  worker_.pusher.forget();
  worker_.rows.forget_gradients();
  discards_.on_all_cleared();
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
  // Once .grad holds the average, the script may look at it or edit it, so it is done for real.
  if (requests_.averaged) worker_.model.scale_gradients(1 / loss_scale);
  requests_.loss_scale = requests_.averaged ? 1 : loss_scale;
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
  step_mode_->prepare_step();
  ParameterGroups groups = worker_.groups();
  StepGradient gradient{.values = worker_.unedited_values(groups),
                        .overflow_is_expected = requests_.loss_scale.has_value()};
  if (TensorFingerprint::is_thorough(step()))
    worker_.guard.warn_of_frozen_edits(gradient.values, groups, worker_.referee());
  worker_.script.end_resumption(groups);
  commit_gradients(Operation::Step, worker_.model.gradients(), samples, gradient);
  msg::Commit& commit = gradient.commit;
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
  worker_.pusher.forget();
  requests_.averaged = true;
  if (requests_.loss_scale) requests_.loss_scale = 1;
}

void WorkerCore::commit_gradients(Operation operation, std::span<const TensorView> gradients,
                                  std::optional<int64_t> samples, StepGradient& gradient) {
  if (samples.value_or(0) < 0) {
    throw UsageError(fmt::format("samples is {}, and it must be 0 or more.", samples.value_or(0)));
  }
  if (requests_.backward_came_after) {
    throw UsageError(
        "backward ran after clip_grad_norm_() or unscale_(), which act on the whole averaged "
        "gradient at the step. Call them once, after the last backward.");
  }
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

// ---- Slots ----

ElasticStepMode& WorkerCore::elastic() {
  if (auto* step_mode = dynamic_cast<ElasticStepMode*>(step_mode_.get())) return *step_mode;
  throw UsageError(
      fmt::format("slots() and loader() are for elastic jobs, and this one is {}. Give the "
                  "optimizer a number of "
                  "slots, or run it with `shardstep run --slots`.",
                  mode_name(worker_.spec.mode)));
}

uint64_t WorkerCore::slot_seed(int64_t step, int slot) const {
  return shardstep::slot_seed(worker_.settings.seed, step, slot);
}

int64_t WorkerCore::begin_slots(int64_t steps) {
  const auto lock = enter();
  return elastic().begin_loop(steps, {});
}

int64_t WorkerCore::begin_loader(int64_t steps, int64_t examples, int64_t batch_size,
                                 bool shuffle) {
  const auto lock = enter();
  return elastic().begin_loop(steps, data_order(examples, batch_size, shuffle).describe());
}

std::optional<Slot> WorkerCore::next_slot(int64_t total_steps,
                                          const std::function<void(bool)>& advance) {
  const auto lock = enter();
  return elastic().next_slot(total_steps, advance);
}

void WorkerCore::begin_slot() {
  const auto lock = enter();
  requests_ = {};
  elastic().begin_slot();
}

void WorkerCore::leave_slots() noexcept {
  if (is_forked()) return;
  const std::unique_lock lock(mutex_, std::try_to_lock);
  auto* step_mode = dynamic_cast<ElasticStepMode*>(step_mode_.get());
  if (lock && step_mode != nullptr && !worker_.session().is_over()) step_mode->give_back();
}

std::vector<int64_t> WorkerCore::batch_indices(int64_t examples, int64_t batch_size, bool shuffle,
                                               Slot slot) {
  const auto lock = lock_in_parent();
  return data_order(examples, batch_size, shuffle).indices(slot.step, slot.slot);
}

DataOrder& WorkerCore::data_order(int64_t examples, int64_t batch_size, bool shuffle) {
  const DataOrder::Plan plan{examples, batch_size, slot_count(),
                             shuffle ? std::optional(worker_.settings.seed) : std::nullopt};
  return data_order_ && data_order_->plan() == plan ? *data_order_ : data_order_.emplace(plan);
}

// ---- The job as a whole ----

void WorkerCore::push_weights() {
  const auto lock = enter();
  require_fixed("push_weights()");
  worker_.require_same_parameters();
  worker_.set_weights(is_source());
}

std::vector<uint64_t> WorkerCore::read_state(const CreateState& create) {
  const auto lock = enter();
  return fetch_state(worker_, create);
}

void WorkerCore::write_state(const OptimizerState& state) {
  const auto lock = enter();
  if (!is_new_) {
    require_whole("load_state_dict()");
    return send_state(worker_, state, is_source());
  }
  const auto create = [&] {
    send_state(worker_, state, is_source());
    is_new_ = false;
    step_mode_->begin(true);
  };
  while (is_new_ && !worker_.sessions->attempt_creation(create)) start();
}

void WorkerCore::checkpoint() {
  const auto lock = enter();
  const ParameterGroups groups = worker_.groups();
  worker_.guard.warn_of_frozen_edits(worker_.unedited_values(groups), groups, worker_.referee());
  worker_.sessions->insist([&] { worker_.session().checkpoint(); });
}

void WorkerCore::register_state(const std::string& name, ScriptState::Save save,
                                ScriptState::Load load) {
  const auto lock = enter();
  worker_.script.add(name, std::move(save), std::move(load));
}

void WorkerCore::join() {
  const auto lock = enter();
  worker_.unedited_values(worker_.groups());
  step_mode_->join();
}

void WorkerCore::close() {
  if (closed_) return;
  const auto lock = enter();
  // No error: the script may have meant the edit for its own use, and the job is still to be saved.
  if (const auto name = worker_.model.replaced_parameter()) {
    say(
        fmt::format("{}: warning: {} was replaced after the last step, and the checkpoint has the "
                    "old one.",
                    job_label(worker_.spec), quote(*name)));
  }
  worker_.guard.warn_of_last_edits(worker_.values(), worker_.groups(), worker_.referee(),
                                   rank() == 0);
  step_mode_->close();
  worker_.guard.remember_model();
  worker_.remotes.dismiss(step());
  closed_ = true;
  worker_.registry.leave();
  worker_.pusher.forget();
  worker_.rows.forget_gradients();
}

void WorkerCore::drop() noexcept {
  if (is_forked()) return;
  if (const std::unique_lock lock(mutex_, std::try_to_lock); lock && !worker_.session().is_over())
    worker_.guard.remember_model();
  abandon("exited without calling close()");
}

void WorkerCore::abandon(const std::string& did) noexcept {
  if (is_forked()) return;
  // A thread that is waiting in a call holds the lock, and leaving must not wait for it.
  if (const std::unique_lock lock(mutex_, std::try_to_lock); lock) {
    worker_.session().abandon(did);
    worker_.remotes.leave();
    worker_.registry.leave();
    worker_.pusher.forget();
  }
}

}  // namespace shardstep
