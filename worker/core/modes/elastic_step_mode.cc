#include "worker/core/modes/elastic_step_mode.h"

#include <fmt/format.h>

#include "common/base/text.h"
#include "worker/core/modes/data_order.h"

namespace shardstep {

void ElasticStepMode::begin(bool /*created*/) {
  installed_.reset();
  set_state(State::kNoSlot);
  worker_.sessions->allow_rejoining([this](const msg::Started&) {
    installed_.reset();
    if (state_ == State::kComputing) set_state(State::kInVain);
  });
  for (bool has_weights = false; !has_weights;) {
    worker_.sessions->attempt([&] { has_weights = lease_and_install(0); });
  }
}

void ElasticStepMode::set_state(State state) {
  worker_.packer->flush();
  state_ = state;
  worker_.route = state == State::kComputing ? worker_.to_session : [](const OutgoingChunk&) {};
}

bool ElasticStepMode::lease_and_install(uint64_t until) {
  lease_ =
      worker_.session().ask<msg::Lease>(msg::Request{.until = until, .batching = loop_.batching});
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
  worker_.record_step(done, overflow_is_expected_);
  return true;
}

int64_t ElasticStepMode::begin_loop(int64_t steps, std::string batching) {
  const Loop& last = finished_loop_;
  const bool repeats = !batching.empty() && !last.batching.empty() && steps == last.steps;
  if (repeats && last.end == steps) {
    say(fmt::format("{}: loader() is run again with the same steps, and so takes {} more.",
                    job_label(worker_.spec), steps));
  } else if (!repeats && steps > 0 && steps <= last.end) {
    // No error: a script may well run its loop once more, in case it had left it early.
    say(fmt::format(
        "{}: warning: this loop is to end at step {}, and the one before ran to step {}, so it "
        "does nothing. Steps count from the start of the job: pass {} for {} more.",
        job_label(worker_.spec), steps, last.end, last.end + steps, steps));
  }
  batchings_.insert(batching);
  worker_.script.keep(ScriptState::kBatching, batching);
  loop_ = {steps, repeats ? last.end + steps : steps, std::move(batching)};
  return loop_.end;
}

// The coordinator holds the workers of one run to one batching. A new run may change it.
void ElasticStepMode::tell_of_new_batching() {
  const std::string& saved = find_state(progress_, ScriptState::kBatching);
  if (saved.empty() || loop_.batching.empty() || !batchings_.insert(saved).second) return;
  say(fmt::format(
      "{}: warning: up to step {} its loader() took {}, and it now takes {}. The order of the "
      "data changes with that, so examples of this epoch may be repeated or left out.",
      job_label(worker_.spec), progress_.steps, printable(saved), loop_.batching));
}

std::optional<Slot> ElasticStepMode::next_slot(int64_t total_steps,
                                               const std::function<void(bool)>& advance) {
  if (state_ == State::kComputing || state_ == State::kInVain) {
    give_back();
    throw UsageError(
        "the loop over slots() went on without calling step(). Every slot must, or its step would "
        "never end. For a slot without data, call step() with no gradients.");
  }
  worker_.unedited_values(worker_.groups());
  set_state(State::kNoSlot);
  post_step_edits_.check(advance != nullptr);
  for (bool ready = false; !ready;) {
    worker_.sessions->attempt([&] {
      if (!lease_and_install(static_cast<uint64_t>(std::max<int64_t>(total_steps, 0)))) return;
      if (lease_.attempt == 0) {
        worker_.session().checkpoint();
      } else {
        worker_.session().ask<msg::Turn>(msg::Accept{});
      }
      ready = true;
    });
  }
  if (lease_.attempt != 0) set_state(State::kComputing);
  restore_buffers();
  worker_.script.restore(progress_);
  // The job has the state that slot 0 began the last step with.
  if (progress_.steps > 0 && advance)
    post_step_edits_.advance(progress_.steps, [&] { advance(progress_.skipped); });
  if (lease_.attempt == 0) {
    finished_loop_ = loop_;
    post_step_edits_.on_loop_end();
    return std::nullopt;
  }
  tell_of_new_batching();
  worker_.pusher.start_round();
  return Slot{static_cast<int64_t>(lease_.step), static_cast<int>(lease_.slot)};
}

void ElasticStepMode::begin_slot() {
  if (lease_.slot == 0) {  // The script's once-a-step work has run.
    restore_buffers();
    worker_.session().post([](Client& client, Time) { client.tell(msg::Computing{}); });
  }
  worker_.pusher.forget();
  worker_.rows.forget_gradients();
  worker_.model.begin_slot(slot_seed(worker_.spec.seed, lease_.step, lease_.slot));
}

void ElasticStepMode::restore_buffers() {
  worker_.model.unpack_resized_buffers(find_state(progress_, ScriptState::kResizedBuffers), true);
  if (buffers_.empty()) return;
  const std::vector<TensorView> values = worker_.values();
  for (const auto& [id, chunk] : buffers_) worker_.packer->unpack(chunk, values);
  worker_.packer->finish_unpacking();
}

void ElasticStepMode::prepare_step() {
  if (state_ == State::kComputing || state_ == State::kInVain) return;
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
  const bool has_slot = state_ == State::kComputing;
  set_state(State::kNoSlot);
  if (has_slot) worker_.session().post([](Client& client, Time) { client.tell(msg::GiveBack{}); });
}

void ElasticStepMode::close() {
  give_back();
  post_step_edits_.warn();
  save_and_leave(worker_);
}

}  // namespace shardstep
