#include "worker/core/modes/async_step_mode.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace shardstep {
namespace {

double squares_of(std::span<const float> values) {
  return std::transform_reduce(values.begin(), values.end(), 0.0, std::plus<>(),
                               [](double value) { return value * value; });
}

}  // namespace

void AsyncStepMode::begin(bool created) {
  if (!created) worker_.script.resume(*worker_.session().start().progress);
  worker_.route = [this](OutgoingChunk chunk) { chunks_.push_back(std::move(chunk)); };
  worker_.sessions->allow_rejoining([this](const msg::Started& started) {
    has_turn_ = has_turn_ && started.has_turn;
    is_known_ = is_known_ && started.known;
    needs_weights_ = true;
  });
  next_turn({});
}

double AsyncStepMode::norm_of(const StepGradient& gradient) const {
  double squares = 0;
  for (const OutgoingChunk& chunk : chunks_) {
    squares += squares_of({chunk.payload.at<float>(), chunk.payload.size() / sizeof(float)});
  }
  for (const auto& of_shard : gradient.rows) {
    for (const RowBlock& block : of_shard) squares += squares_of(block.values());
  }
  const msg::Commit& commit = gradient.commit;
  return std::sqrt(squares) / commit.loss_scale /
         static_cast<double>(std::max<int64_t>(commit.samples, 1));
}

float AsyncStepMode::step(StepGradient gradient) {
  msg::Commit& commit = gradient.commit;
  commit.round = ++pushes_;
  commit.attempt = 1;
  Metrics metrics = std::exchange(commit.metrics, {});
  double norm = -1;
  if (const double max_norm = std::exchange(commit.max_norm, -1); max_norm >= 0) {
    norm = commit.non_finite < 0 ? norm_of(gradient) : INFINITY;
    if (std::isfinite(norm))
      commit.clip_factor = static_cast<float>(std::min(1.0, max_norm / (norm + 1e-6)));
  }
  worker_.pack_buffers(gradient.values, commit, worker_.route);
  // Under a bound, rows that came before the next turn could be too stale for it.
  Lookups prefetch = worker_.rows.take_prefetch();
  if (worker_.spec.max_staleness >= 0) prefetch.clear();

  const ClientHandle::Command push = [commit, chunks = std::exchange(chunks_, {}),
                                      rows = std::move(gradient.rows),
                                      prefetch](Client& client, Time now) {
    client.look_up(prefetch, now);
    client.apply(commit, now);
    for (const OutgoingChunk& chunk : chunks) client.push(chunk);
    client.push_rows(rows);
  };
  msg::Done done;
  bool applied = false;
  while (has_turn_ && !applied) {
    applied = worker_.sessions->attempt([&] {
      worker_.rows.expire();
      done = worker_.install(gradient.values, [&](const Session::OnChunk& on_chunk) {
        return worker_.session().call(push, on_chunk);
      });
    });
  }
  worker_.pusher.start_round();

  msg::NextTurn request;
  if (applied) {
    request.commit = std::make_unique<msg::Commit>(commit);
    request.staleness = done.staleness;
    ++staleness_[done.staleness];
  } else {
    done.skipped =
        "the job had rolled back or gone on without this worker, so its gradient was dropped";
  }
  next_turn(std::move(request));
  done.grad_norm = norm;
  done.metrics = std::move(metrics);
  worker_.record_step(done, applied && gradient.overflow_is_expected);
  return commit.clip_factor;
}

void AsyncStepMode::next_turn(msg::NextTurn request) {
  worker_.sessions->insist([&] {
    if (!is_known_) request.commit.reset();
    worker_.steps = static_cast<int64_t>(worker_.session().ask<msg::Turn>(request).steps);
    request.commit.reset();
    has_turn_ = is_known_ = true;
    worker_.sessions->confirm();
    if (request.joining || (!needs_weights_ && worker_.spec.max_staleness < 0)) return;
    worker_.pull_weights();
    needs_weights_ = false;
  });
}

void AsyncStepMode::join() {
  msg::NextTurn request;
  request.joining = true;
  next_turn(std::move(request));
  needs_weights_ = true;
  next_turn({});
}

void AsyncStepMode::close() {
  worker_.sessions->insist([&] { worker_.pull_weights(); });
  save_and_leave(worker_);
}

}  // namespace shardstep
