#include "worker/core/modes/elastic_step_mode.h"

#include <fmt/format.h>

#include "common/base/text.h"
#include "common/os/output_queue.h"

namespace shardstep {

void ElasticStepMode::begin(bool /*created*/) {
  installed_.reset();
  set_state(State::kNoSlot);
  worker_.on_wait = [this] { heed_sigterm(); };
  worker_.sessions->allow_rejoining([this](const msg::Started&) {
    installed_.reset();
    if (state_ == State::kComputing) set_state(State::kInVain);
  });
  for (bool has_weights = false; !has_weights;) {
    worker_.sessions->attempt([&] { has_weights = lease_and_install({}); });
  }
}

void ElasticStepMode::set_state(State state) {
  worker_.packer->flush();
  state_ = state;
  worker_.route = state == State::kComputing ? worker_.to_session : [](const OutgoingChunk&) {};
}

bool ElasticStepMode::lease_and_install(msg::Request request) {
  lease_ = worker_.session().ask<msg::Lease>(std::move(request));
  worker_.sessions->confirm();
  if (lease_.progress) progress_ = std::move(*lease_.progress);
  if (installed_ == lease_.round) return true;
  installed_.reset();
  worker_.rows.expire();
  worker_.steps = static_cast<int64_t>(lease_.step);
  const msg::Done done = worker_.install(worker_.values(), [&](const Session::OnChunk& on_chunk) {
    return worker_.session().fetch(-1, [&](const IncomingChunk& chunk) {
      if (worker_.placement->chunks()[chunk.data.chunk].is_buffer)
        buffers_[chunk.data.chunk] = chunk;
      on_chunk(chunk);
    });
  });
  if (done.gone) return false;
  installed_ = lease_.round;
  ++installs_;
  worker_.record_step(done, overflow_is_expected_);
  return true;
}

// ---- The loop ----

void ElasticStepMode::begin_loop() {
  load_us_ = -1;
  if (!sigterm_) sigterm_.emplace(worker_.settings.grace_seconds);
}

void ElasticStepMode::set_load_time(std::optional<double> seconds) {
  load_us_ = seconds ? static_cast<int64_t>(*seconds * 1e6) : -1;
}

std::optional<Slot> ElasticStepMode::next_slot(const Advance& advance) {
  if (owes_gradient()) {
    if (task() == LoopTask::kAfterStep) return hand_out(LoopTask::kGradient, slot().step, 0);
    give_back();
    throw slot_without_step();
  }
  worker_.unedited_values(worker_.groups());
  msg::Request request = worker_.loop.request();
  request.load_us = load_us_;
  request.result = take_result();
  set_state(State::kNoSlot);
  post_step_edits_.check(advance != nullptr);
  await_lease(std::move(request));

  const bool is_gradient = lease_.task == wire::Task::Gradient;
  if (lease_.attempt != 0) set_state(is_gradient ? State::kComputing : State::kInTask);
  restore_script(advance);
  if (lease_.attempt == 0) {
    worker_.loop.finish();
    post_step_edits_.on_loop_end();
    return std::nullopt;
  }
  worker_.pusher.start_round();
  LoopTask next =
      lease_.task == wire::Task::Validation ? LoopTask::kValidation : LoopTask::kAfterStep;
  if (is_gradient) {
    worker_.loop.compare_batching(progress_);
    const bool has_hook = progress_.owes_after_step && worker_.loop.plan().has_after_step;
    if (lease_.slot != 0 || !has_hook) next = LoopTask::kGradient;
  }
  return hand_out(next, static_cast<int64_t>(lease_.step), lease_.slot);
}

std::unique_ptr<msg::TaskResult> ElasticStepMode::take_result() {
  if (state_ != State::kInTask) return nullptr;
  auto result = std::make_unique<msg::TaskResult>();
  result->metrics = worker_.metrics.take();
  if (lease_.task == wire::Task::AfterStep) {
    worker_.script.keep(ScriptState::kResizedBuffers,
                        find_state(progress_, ScriptState::kResizedBuffers));
    result->report = std::make_unique<msg::Report>(worker_.script.full_report(worker_.groups()));
  }
  return result;
}

void ElasticStepMode::await_lease(msg::Request request) {
  if (request.result && SigtermDeferral::is_pending()) {
    request.until = 0;  // It hands in the result, and asks for nothing.
    worker_.sessions->attempt([&] { worker_.session().ask<msg::Lease>(request); });
  }
  for (bool ready = false; !ready; request.result.reset()) {
    heed_sigterm();
    worker_.sessions->attempt([&] {
      if (!lease_and_install(request)) return;
      heed_sigterm();
      if (lease_.attempt == 0) {
        worker_.session().checkpoint();
      } else {
        worker_.session().ask<msg::Turn>(msg::Accept{});
      }
      ready = true;
    });
  }
}

void ElasticStepMode::restore_script(const Advance& advance) {
  restore_buffers();
  worker_.script.restore(progress_);
  worker_.loop.restore(progress_);
  worker_.metrics.of_step = progress_.metrics;
  worker_.metrics.of_validation = progress_.validation;
  // The job has the state that slot 0 began the last step with.
  if (progress_.steps > 0 && advance && !progress_.concluded)
    post_step_edits_.advance(progress_.steps, [&] { advance(progress_.skipped); });
}

void ElasticStepMode::begin_slot() {
  if (lease_.slot == 0 && owes_gradient()) {  // The script's once-a-step work has run.
    restore_buffers();
    worker_.session().post([](Client& client, Time) { client.tell(msg::Computing{}); });
  }
  reset_script(worker_);
}

void ElasticStepMode::leave_loop() {
  give_back();
  heed_sigterm();
  sigterm_.reset();
}

void ElasticStepMode::heed_sigterm() {
  if (!sigterm_ || !SigtermDeferral::is_pending() || state_ != State::kNoSlot) return;
  say(fmt::format("{}: {} leaves on SIGTERM, with no work in hand.", job_label(worker_.spec),
                  worker_.settings.label()));
  worker_.session().abandon("left on SIGTERM", ExitCode::kStopped);
  flush_output(Clock::now() + std::chrono::seconds(1));
  SigtermDeferral::die();
}

// ---- Steps ----

void ElasticStepMode::restore_buffers() {
  worker_.model.unpack_resized_buffers(find_state(progress_, ScriptState::kResizedBuffers), true);
  if (buffers_.empty()) return;
  const std::vector<TensorView> values = worker_.values();
  for (const auto& [id, chunk] : buffers_) worker_.packer->unpack(chunk, values);
  worker_.packer->finish_unpacking();
}

void ElasticStepMode::check_step() const {
  if (state_ == State::kInTask || (owes_gradient() && task() != LoopTask::kGradient))
    throw step_in_hook();
  if (owes_gradient()) return;
  throw UsageError(state_ == State::kStepped ? "step() was called twice for one slot."
                                             : "this job is elastic, so step() belongs inside a "
                                               "loop over job.slots() or job.loader().");
}

float ElasticStepMode::step(StepGradient gradient) {
  overflow_is_expected_ = gradient.overflow_is_expected;
  post_step_edits_.on_step(lease_.step, *gradient.commit.report, gradient.values);
  if (state_ == State::kComputing) {
    if (lease_.slot == 0) {
      worker_.pack_buffers(gradient.values, gradient.commit, worker_.to_session);
    } else {
      gradient.commit.report->states.clear();
    }
    // If this fails the slot is leased again, to this worker or another.
    worker_.sessions->attempt([&] {
      worker_.session().call([commit = std::move(gradient.commit), rows = std::move(gradient.rows)](
                                 Client& client, Time now) mutable {
        client.push_rows(rows);
        client.deliver(std::move(commit), now);
      });
    });
  }
  set_state(State::kStepped);
  return 1;
}

void ElasticStepMode::give_back() {
  const bool has_slot = state_ == State::kComputing || state_ == State::kInTask;
  set_state(State::kNoSlot);
  if (has_slot) worker_.session().post([](Client& client, Time) { client.tell(msg::GiveBack{}); });
}

void ElasticStepMode::close() {
  leave_loop();
  post_step_edits_.warn();
  save_and_leave(worker_);
}

}  // namespace shardstep
