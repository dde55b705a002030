#include "worker/core/modes/local_step_mode.h"

#include <algorithm>

#include <fmt/format.h>

#include "common/base/text.h"
#include "common/job/fragments.h"

namespace shardstep {
namespace {

template <typename Operator>
Bytes elementwise(const Bytes& a, const Bytes& b, const BytePool& pool, Operator apply) {
  Bytes result = pool.take(a.size());
  std::transform(a.at<float>(), a.at<float>(a.size()), b.at<float>(), result.at<float>(), apply);
  return result;
}

}  // namespace

void LocalStepMode::begin(bool /*created*/) {
  worker_.sessions->allow_rejoining([this](const msg::Started&) {
    ++rejoins_;
    is_adrift_ = true;
    awaited_ = Awaited::kNothing;
  });
  synchronized([] {});
}

void LocalStepMode::synchronized(const std::function<void()>& work) {
  worker_.sessions->insist([&] {
    if (is_adrift_) start_over();
    work();
  });
}

void LocalStepMode::start_over() {
  is_adrift_ = true;
  do {
    worker_.session().post([](Client& client, Time now) { client.ask(msg::Request(), now); });
    awaited_ = Awaited::kLease;
    receive(true);
  } while (was_overtaken_);
  for (const auto& [chunk, weights] : global_) arrived_.insert(chunk);
  install(std::exchange(arrived_, {}), false);
  std::erase_if(global_, [&](const auto& entry) {
    const uint32_t tensor = worker_.placement->chunks()[entry.first].segments[0].tensor;
    return worker_.spec.tensors[tensor].kind == TensorKind::Frozen;
  });
  std::fill(work_.begin(), work_.end(), 0);
  worker_.steps = static_cast<int64_t>(lease_.step);
  merge_at_.reset();
  is_adrift_ = false;
}

// ---- Steps ----

uint64_t& LocalStepMode::due_work() {
  return work_.at(fragment_due_at(worker_.spec, lease_.due_at));
}

bool LocalStepMode::is_hurried() const {
  return awaited_ != Awaited::kLease && worker_.session().is_hurried(lease_.round);
}

float LocalStepMode::step(StepGradient gradient) {
  worker_.skipped = gradient.commit.non_finite >= 0;
  worker_.metrics.of_step = std::move(gradient.commit.metrics);
  ++worker_.steps;
  for (uint64_t& batches : work_) batches += batches_per_step_;
  synchronized([&] {
    receive(false);
    if (merge_at_ && worker_.steps < *merge_at_ && !is_hurried()) return;
    if (merge_at_) finish_round();
    const auto due_at = static_cast<int64_t>(lease_.due_at);
    if (due_work() == 0 || (worker_.steps < due_at && !is_hurried())) return;
    worker_.steps = due_at;
    push(false);
    if (worker_.settings.delay == 0) finish_round();
  });
  return 1;
}

void LocalStepMode::refuse_thawed_parameters() const {
  const std::vector<TensorSpec>& tensors = worker_.spec.tensors;
  const auto is_frozen = [](const TensorSpec& each) {
    return each.kind == TensorKind::Frozen || each.kind == TensorKind::Local;
  };
  if (std::none_of(tensors.begin(), tensors.end(), is_frozen)) return;
  const std::vector<TensorView> gradients = worker_.model.gradients();
  for (size_t i = 0; i < gradients.size(); ++i) {
    if (!gradients[i] || !is_frozen(tensors[i])) continue;
    throw UsageError(fmt::format(
        "{} has a gradient, and was frozen when this job of local steps began, so each worker "
        "would train its own. Freeze it only after making the optimizer.",
        quote(tensors[i].name)));
  }
}

void LocalStepMode::push(bool closing) {
  worker_.require_same_parameters();
  refuse_thawed_parameters();
  const JobSpec& spec = worker_.spec;
  const std::vector<uint32_t> fragments = fragments_of(spec);
  std::vector<TensorView> due = worker_.values();
  for (size_t i = 0; i < due.size(); ++i) {
    const TensorKind kind = spec.tensors[i].kind;
    const bool travels = kind == TensorKind::Parameter || kind == TensorKind::Buffer;
    if (!travels || fragments[i] != fragment_due_at(spec, lease_.due_at)) due[i] = {};
  }
  msg::Commit commit = worker_.new_commit(Operation::Step);
  std::vector<OutgoingChunk> chunks;
  worker_.pack_all(*worker_.packer, due, commit, [&](OutgoingChunk chunk) {
    chunk.is_gradient = !worker_.placement->chunks()[chunk.chunk].is_buffer;
    chunk.payload = chunk.is_gradient
                        ? elementwise(global_.at(chunk.chunk), chunk.payload, pool_, std::minus<>())
                        : pool_.take_copy(chunk.payload);
    chunks.push_back(std::move(chunk));
  });
  worker_.pusher.start_round();
  for (const OutgoingChunk& chunk : chunks) {
    if (const int32_t tensor = worker_.packer->non_finite(chunk.chunk); tensor >= 0) {
      throw DataError(fmt::format(
          "{}: at step {}, {} is not finite on {}, so it has not been sent. The global weights are "
          "unharmed, and a new worker starts from them.",
          job_label(spec), worker_.steps.load(), quote(spec.tensors[tensor].name),
          worker_.settings.label()));
    }
  }
  commit.groups = {outer_settings(spec)};
  commit.group_of = outer_group_of(spec);
  commit.step = worker_.steps;
  commit.work = std::exchange(due_work(), 0);
  commit.closing = closing;
  commit.launched = worker_.settings.world_size;
  worker_.session().post(
      [commit = std::move(commit), chunks = std::move(chunks)](Client& client, Time now) mutable {
        for (OutgoingChunk& chunk : chunks) client.push(std::move(chunk));
        client.deliver(std::move(commit), now);
      });
  awaited_ = Awaited::kLease;
  merge_at_ = worker_.steps + worker_.settings.delay;
}

// ---- Answers ----

void LocalStepMode::receive(bool waits) {
  const Session::OnChunk keep = [&](const IncomingChunk& chunk) {
    global_[chunk.data.chunk] = chunk.payload;
    arrived_.insert(chunk.data.chunk);
  };
  while (auto answer =
             worker_.session().next_answer(keep, waits && awaited_ != Awaited::kNothing)) {
    if (auto* lease = std::get_if<msg::Lease>(&*answer)) {
      lease_ = std::move(*lease);
      awaited_ = Awaited::kWeights;
      worker_.sessions->confirm();
      continue;
    }
    const auto* done = std::get_if<msg::Done>(&*answer);
    expect(done != nullptr && awaited_ == Awaited::kWeights, "a server answered another question");
    was_overtaken_ = done->gone;
    awaited_ = Awaited::kNothing;
    return;
  }
}

void LocalStepMode::finish_round() {
  receive(true);
  if (!lease_.counted || was_overtaken_) {
    say(fmt::format(
        "{}: {} was too late for a round, so it goes on from the global weights of step {}.",
        job_label(worker_.spec), worker_.settings.label(), lease_.step));
    return start_over();
  }
  merge_at_.reset();
  install(std::exchange(arrived_, {}), worker_.settings.delay > 0);
  worker_.steps = std::max(worker_.steps.load(), static_cast<int64_t>(lease_.step));
}

void LocalStepMode::install(const std::set<uint32_t>& chunks, bool merges) {
  const std::vector<TensorView> values = worker_.values();
  std::map<uint32_t, Bytes> means;
  for (const uint32_t chunk : chunks) {
    if (!merges || worker_.placement->chunks()[chunk].is_buffer) continue;
    worker_.packer->pack(chunk, 0, values, [&](const OutgoingChunk& own) {
      means[own.chunk] = elementwise(own.payload, global_.at(own.chunk), pool_,
                                     [](float a, float b) { return 0.5F * a + 0.5F * b; });
    });
  }
  worker_.packer->flush();
  worker_.install(values, [&](const Session::OnChunk& write) {
    for (const uint32_t chunk : chunks)
      write({{.chunk = chunk}, (means.contains(chunk) ? means : global_).at(chunk)});
    return msg::Done();
  });
}

void LocalStepMode::settle() {
  synchronized([&] { receive(true); });
}

// ---- The end ----

void LocalStepMode::join() {
  throw UsageError(
      "a job of local steps needs no join(): a worker that is out of data calls close().");
}

void LocalStepMode::close() {
  const int64_t reached = worker_.steps;
  const uint64_t rejoins = rejoins_;
  const bool was_adrift = is_adrift_;  // It has rejoined in checkpoint(), and taken no step since.
  const auto has_lost_steps = [&] {
    return (was_adrift || rejoins_ != rejoins) && worker_.steps < reached;
  };
  synchronized([&] {
    if (has_lost_steps()) return;
    if (merge_at_) finish_round();
    while (due_work() > 0) {
      push(true);
      finish_round();
    }
    msg::NextTurn request;
    request.joining = true;
    worker_.session().ask<msg::Turn>(std::move(request));
    start_over();
    worker_.session().checkpoint();
  });
  if (has_lost_steps()) {
    worker_.session().abandon("lost its last steps in close()");
    throw PeerLostError(fmt::format(
        "{}: {} had reached step {}, and lost its connection in close(). The job is at step {}. "
        "Run it again to train the rest.",
        job_label(worker_.spec), worker_.settings.label(), reached, worker_.steps.load()));
  }
  leave(worker_);
}

}  // namespace shardstep
