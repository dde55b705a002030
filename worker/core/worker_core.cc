#include "worker/core/worker_core.h"

#include <unistd.h>

#include <fmt/format.h>

#include "common/base/text.h"
#include "worker/core/modes/async_step_mode.h"
#include "worker/core/modes/elastic_step_mode.h"
#include "worker/core/modes/fixed_loop.h"
#include "worker/core/modes/local_step_mode.h"
#include "worker/core/modes/replicated_step_mode.h"

namespace shardstep {
namespace {

std::unique_ptr<StepMode> make_step_mode(WorkerState& worker) {
  if (worker.spec.mode == Mode::Async) return std::make_unique<AsyncStepMode>(worker);
  if (worker.spec.mode == Mode::Elastic) return std::make_unique<ElasticStepMode>(worker);
  if (worker.spec.mode == Mode::Local) return std::make_unique<LocalStepMode>(worker);
  if (steps_on_workers(worker.spec)) return std::make_unique<ReplicatedStepMode>(worker);
  return std::make_unique<FixedStepMode>(worker);
}

}  // namespace

WorkerCore::WorkerCore(const Options& options, std::vector<TensorSpec> tensors,
                       OptimizerKind optimizer, ModelAdapter& model, Network& network)
    : process_(getpid()),
      worker_(WorkerState::join(options, std::move(tensors), optimizer, model, network)),
      shares_buffers_(options.broadcast_buffers),
      discards_(worker_.spec.tensors.size()) {
  step_mode_ = make_step_mode(worker_);
  replicated_ = dynamic_cast<ReplicatedStepMode*>(step_mode_.get());
  local_ = dynamic_cast<LocalStepMode*>(step_mode_.get());
  const Settings& settings = worker_.settings;
  if (!settings.resume_is_given) {
    const auto steps = static_cast<int64_t>(worker_.session().start().progress->steps);
    worker_.guard.require_last_model(worker_.values(), worker_.groups(), steps,
                                     settings.job_is_given ? digest() : std::string());
  }
  worker_.registration.set_last_model(std::nullopt);
  start();
  if (replicated_ != nullptr && std::exchange(is_new_, false)) replicated_->begin(true);
  if (local_ != nullptr && is_new_) write_state(OptimizerState(worker_.spec.tensors.size()));
  warn_of_siblings();
  if (auto* fixed = dynamic_cast<FixedStepMode*>(step_mode_.get())) {
    fixed_loop_ = std::make_unique<FixedLoop>(
        worker_, *fixed,
        FixedLoop::Calls{.finish_step = [this] { finish_pending_step(); },
                         .checkpoint = [this] { save(); }});
  }
  loop_ = fixed_loop_ ? fixed_loop_.get() : dynamic_cast<StepLoop*>(step_mode_.get());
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
    say(fmt::format("{}: {} {} step {}.", job_label(worker_.spec), worker_.settings.label(),
                    started.joined ? "enters the running job at" : "resumes from the checkpoint of",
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
  for (const auto& [job, its_step] : worker_.registration.siblings()) {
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
  if (replicated_ != nullptr)
    throw UsageError(
        "overlap hides the wait for the servers' step, and step_on=\"workers\" has none.");
  if (!worker_.rows.nothing().empty()) {
    throw UsageError("overlap is for dense parameters, and this model has sparse ones or tables.");
  }
  worker_.overlaps = true;
  worker_.session().post([](Client& client, Time) { client.favour_first_layers(); });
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

// ---- The job as a whole ----

void WorkerCore::push_weights() {
  const auto lock = enter();
  require_fixed("push_weights()");
  worker_.require_same_parameters();
  if (replicated_ != nullptr) replicated_->averager().finish();
  worker_.set_weights(is_source());
  if (replicated_ != nullptr) replicated_->on_weights_pushed();
}

std::vector<uint64_t> WorkerCore::read_state(const CreateState& create) {
  const auto lock = enter();
  return fetch_state(worker_, create);
}

void WorkerCore::read_ema(const CreateState& create) {
  const auto lock = enter();
  if (worker_.spec.ema_decay == 0)
    throw UsageError("this job keeps no moving average. Give its optimizer an ema_decay.");
  fetch_array(worker_, kEmaArray, create);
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
  save();
}

void WorkerCore::save() {
  finish_pending_step();
  if (replicated_ != nullptr) return replicated_->checkpoint();
  if (local_ != nullptr) {
    local_->settle();
  } else {
    const ParameterGroups groups = worker_.groups();
    worker_.guard.warn_of_frozen_edits(worker_.unedited_values(groups), groups, worker_.referee());
  }
  worker_.sessions->insist([&] { worker_.session().checkpoint(); });
}

void WorkerCore::register_state(const std::string& name, ScriptState::Save save,
                                ScriptState::Load load) {
  const auto lock = enter();
  if (local_ != nullptr) {
    throw UsageError(
        fmt::format("{} cannot be registered: the checkpoints of a job of local steps hold no one "
                    "worker's state. Place schedules and data by job.step.",
                    quote(name)));
  }
  worker_.script.add(name, std::move(save), std::move(load));
}

void WorkerCore::join() {
  const auto lock = enter();
  if (local_ == nullptr) worker_.unedited_values(worker_.groups());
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
  if (!steps_here()) {
    worker_.guard.warn_of_last_edits(worker_.values(), worker_.groups(), worker_.referee(),
                                     rank() == 0);
  }
  step_mode_->close();
  worker_.guard.remember_model();
  worker_.remotes.dismiss(step());
  closed_ = true;
  worker_.registration.leave();
  worker_.pusher.forget();
  worker_.rows.forget_gradients();
}

void WorkerCore::drop() noexcept {
  if (is_forked()) return;
  if (const std::unique_lock lock(mutex_, std::try_to_lock); lock && !worker_.session().is_over()) {
    worker_.guard.remember_model();
    if (replicated_ != nullptr && replicated_->unsaved_steps() > 0 && rank() == 0) {
      say(
          fmt::format("{}: warning: the optimizer was not closed, so the servers have the job only "
                      "up to step {} of {}.",
                      job_label(worker_.spec), step() - replicated_->unsaved_steps(), step()));
    }
  }
  abandon("exited without calling close()");
}

void WorkerCore::abandon(const std::string& did) noexcept {
  if (is_forked()) return;
  // A thread that is waiting in a call holds the lock, and leaving must not wait for it.
  if (const std::unique_lock lock(mutex_, std::try_to_lock); lock) {
    worker_.session().abandon(did);
    if (loop_ != nullptr) loop_->leave_loop();
    worker_.remotes.leave();
    worker_.registration.leave();
    worker_.pusher.forget();
  }
}

}  // namespace shardstep
