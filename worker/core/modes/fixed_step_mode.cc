#include "worker/core/modes/fixed_step_mode.h"

#include <cmath>

namespace shardstep {

void FixedStepMode::begin(bool created) {
  if (created) return;
  // Of a parameter that another optimizer trains, this job has only the value from its start.
  const std::vector<TensorView> values = worker_.values();
  const ParameterGroups groups = worker_.groups();
  worker_.pull_weights([&](uint32_t tensor) {
    return groups.of_tensor[tensor] < 0 && worker_.registration.another_trains(values[tensor].data);
  });
  worker_.script.resume(*worker_.session().start().progress);
}

float FixedStepMode::step(StepGradient gradient) {
  auto buffers = worker_.offer_buffers(gradient.values, gradient.commit);
  if (!gradient.rows.empty()) {
    worker_.session().post([lookups = worker_.rows.take_prefetch(),
                            rows = std::move(gradient.rows)](Client& client, Time now) {
      client.look_up(lookups, now);
      client.push_rows(rows);
    });
  }
  const bool clips = gradient.commit.max_norm >= 0;
  const msg::Done done = worker_.install(gradient.values, [&](const Session::OnChunk& on_chunk) {
    return worker_.run_round(std::move(gradient.commit), std::move(buffers), on_chunk);
  });
  worker_.record_step(done, gradient.overflow_is_expected);
  if (clips && worker_.skipped) worker_.grad_norm = INFINITY;
  return done.clip_factor;
}

void FixedStepMode::join() {
  refuse_siblings();
  follow_others(Operation::Join);
}

void FixedStepMode::refuse_siblings() const {
  if (worker_.settings.world_size > 1 && !worker_.registration.siblings().empty()) {
    throw UsageError(
        "join() cannot follow two optimizers at once: the other ranks would wait for the second "
        "for ever. Give every rank the same number of steps, or close() the other optimizer "
        "first.");
  }
}

msg::Done FixedStepMode::follow_others(Operation until, Metrics metrics) {
  for (const std::vector<TensorView> values = worker_.values();;) {
    msg::Commit commit;
    commit.operation = until;
    commit.metrics = std::exchange(metrics, {});
    msg::Done done = worker_.install(values, [&](const Session::OnChunk& on_chunk) {
      return worker_.run_round(std::move(commit), {}, on_chunk);
    });
    if (done.operation == until) return done;
    if (done.operation == Operation::Step) worker_.record_step(done, true);
  }
}

}  // namespace shardstep
