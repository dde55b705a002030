#include "worker/core/replica/gradient_averager.h"

#include <algorithm>
#include <set>

#include "worker/core/model/job_checks.h"

namespace shardstep {
namespace {

/// The arrival of a gradient that this backward has not reached.
constexpr int64_t kLast = INT64_MAX;

template <typename Test>
bool any_tensor(const Chunk& chunk, Test test) {
  return std::any_of(chunk.segments.begin(), chunk.segments.end(),
                     [&](const Segment& segment) { return test(segment.tensor); });
}

}  // namespace

GradientAverager::GradientAverager(WorkerState& worker, JobCollectives& collectives)
    : worker_(worker),
      collectives_(collectives),
      placement_(*worker.placement),
      gradients_(worker.spec.tensors.size()),
      views_(gradients_.size()),
      is_own_(gradients_.size()) {
  own_tensors();
}

const std::vector<bool>& GradientAverager::own_tensors() {
  if (generation_ == OpenWorkerRegistration::generation()) return is_own_;
  generation_ = OpenWorkerRegistration::generation();
  const std::vector<TensorView> values = worker_.values();
  const ParameterGroups groups = worker_.groups();
  std::set<const void*> offered;
  for (size_t i = 0; i < values.size(); ++i) {
    if (worker_.spec.tensors[i].kind == TensorKind::Buffer) continue;
    is_own_[i] = groups.of_tensor[i] >= 0 || worker_.registration.is_to_average(values[i].data);
    if (groups.of_tensor[i] < 0) offered.insert(values[i].data);
  }
  worker_.registration.set_offered(std::move(offered));
  return is_own_;
}

void GradientAverager::on_gradient(uint32_t tensor, TensorView gradient, bool hold) {
  if (!own_tensors()[tensor]) return;
  if (summary_) finish();  // An error has cut the last backward short, just before its end.
  Gradient& state = gradients_[tensor];
  state.is_used = true;
  state.is_stale = state.has_left;
  if (hold) return;
  if (!is_in_pass_) begin_pass();
  state.arrival = ++hooks_;
  views_[tensor] = std::move(gradient);
  for (; chunks_sent_ < order_->size() && is_complete((*order_)[chunks_sent_]); ++chunks_sent_) {
    const uint32_t chunk = (*order_)[chunks_sent_];
    collectives_.send_chunk(chunk, views_);
    for (const Segment& segment : placement_.chunks()[chunk].segments)
      gradients_[segment.tensor].has_left = true;
  }
}

void GradientAverager::begin_pass() {
  if (!order_) {
    // Backward usually reaches the last layers first.
    std::vector<int64_t> guess(gradients_.size());
    for (size_t i = 0; i < guess.size(); ++i) {
      if (is_own_[i] && worker_.spec.tensors[i].kind == TensorKind::Parameter)
        guess[i] = static_cast<int64_t>(guess.size() - i);
    }
    learn_order(guess);
  }
  is_in_pass_ = true;
  collectives_.begin_chunks();
}

bool GradientAverager::is_complete(uint32_t chunk) const {
  const Chunk& layout = placement_.chunks()[chunk];
  return !any_tensor(layout, [&](uint32_t i) { return gradients_[i].is_expected && !views_[i]; }) &&
         any_tensor(layout, [&](uint32_t i) { return static_cast<bool>(views_[i]); });
}

std::vector<TensorView> GradientAverager::own_gradients() {
  own_tensors();
  std::vector<TensorView> all = worker_.model.gradients();
  for (size_t i = 0; i < all.size(); ++i) {
    if (!is_own_[i]) all[i] = {};
    if (all[i]) check_gradient(worker_.spec.tensors[i], all[i], worker_.device);
  }
  return all;
}

void GradientAverager::send_rest() {
  if (!is_in_pass_ || summary_) return;
  const std::vector<TensorView> sent = std::exchange(views_, own_gradients());
  const size_t count = gradients_.size();
  JobCollectives::Integers summary(2 * count);  // The arrivals, and then which are stale.
  for (size_t i = 0; i < count; ++i) {
    const Gradient& state = gradients_[i];
    const bool has_changed = views_[i].data != sent[i].data || views_[i].version != sent[i].version;
    if (state.is_used && views_[i]) summary[i] = state.arrival > 0 ? state.arrival : kLast;
    summary[count + i] = state.is_stale || (state.has_left && has_changed) ? 1 : 0;
  }
  summary_ = collectives_.start("backward()", Combiner::Max, summary);
  for (const uint32_t chunk : std::span(*order_).subspan(chunks_sent_))
    collectives_.send_chunk(chunk, views_);
}

void GradientAverager::finish() {
  send_rest();
  if (!summary_) return;
  const std::vector<TensorView> own = std::exchange(views_, std::vector<TensorView>(views_.size()));
  const JobCollectives::Ticket ticket = *std::exchange(summary_, std::nullopt);
  is_in_pass_ = false;
  chunks_sent_ = 0;
  hooks_ = 0;
  std::fill(gradients_.begin(), gradients_.end(), Gradient());

  std::vector<TensorView> targets = own;
  try {
    worker_.packer->flush();
    const JobCollectives::Integers summary = collectives_.finish(ticket);
    const auto arrivals = std::span(summary).first(own.size());
    const auto is_used = [&](uint32_t i) { return arrivals[i] != 0; };
    const auto is_stale = [&](uint32_t i) { return is_used(i) && summary[own.size() + i] != 0; };
    std::vector<bool> is_done(placement_.chunks().size());
    for (const uint32_t chunk : *order_) {
      is_done[chunk] = !any_tensor(placement_.chunks()[chunk], is_stale);
      is_done[chunk] ? install(chunk, arrivals, targets) : void(collectives_.average_of(chunk));
    }
    std::vector<uint32_t> late;
    for (uint32_t chunk = 0; chunk < is_done.size(); ++chunk) {
      if (!is_done[chunk] && any_tensor(placement_.chunks()[chunk], is_used)) late.push_back(chunk);
    }
    collectives_.begin_chunks();
    for (const uint32_t chunk : late) collectives_.send_chunk(chunk, own);
    worker_.packer->flush();
    for (const uint32_t chunk : late) install(chunk, arrivals, targets);
    learn_order(arrivals);
  } catch (...) {
    worker_.packer->finish_unpacking();
    worker_.session().abandon("could not finish averaging its gradients");
    worker_.registration.leave();
    throw;
  }
  worker_.packer->finish_unpacking();
}

void GradientAverager::install(uint32_t chunk, std::span<const int64_t> arrivals,
                               std::vector<TensorView>& targets) {
  IncomingChunk average{{.chunk = chunk}, collectives_.average_of(chunk)};
  const std::vector<Segment>& segments = placement_.chunks()[chunk].segments;
  for (const Segment& segment : segments) {
    TensorView& target = targets[segment.tensor];
    // As under DDP, a gradient that no rank has used is left alone.
    if (arrivals[segment.tensor] == 0) {
      average.data.unchanged.push_back(segment.tensor);
    } else if (!target) {
      target = worker_.model.create_gradient(segment.tensor);
      check_gradient(worker_.spec.tensors[segment.tensor], target, worker_.device);
    }
  }
  if (average.data.unchanged.size() == segments.size()) return;
  expect(!average.payload.empty(), "a gradient has no average");
  worker_.packer->unpack(average, targets);
}

void GradientAverager::learn_order(std::span<const int64_t> arrivals) {
  std::vector<int64_t> completed_at(placement_.chunks().size());
  for (size_t i = 0; i < arrivals.size(); ++i) {
    gradients_[i].is_expected = arrivals[i] != 0 && arrivals[i] != kLast;
    for (const uint32_t chunk : placement_.of_tensor(i))
      completed_at[chunk] = std::max(completed_at[chunk], arrivals[i]);
  }
  // A chunk that was ever used stays, at the end. To send nothing for it costs little.
  for (const uint32_t chunk : order_.value_or(std::vector<uint32_t>())) {
    if (completed_at[chunk] == 0) completed_at[chunk] = kLast;
  }
  std::vector<uint32_t>& order = order_.emplace();
  for (uint32_t chunk = 0; chunk < completed_at.size(); ++chunk) {
    if (completed_at[chunk] != 0) order.push_back(chunk);
  }
  std::stable_sort(order.begin(), order.end(),
                   [&](uint32_t a, uint32_t b) { return completed_at[a] < completed_at[b]; });
}

void GradientAverager::settle(bool all) {
  const auto is_used = [](const Gradient& state) { return state.is_used; };
  if (!all && std::none_of(gradients_.begin(), gradients_.end(), is_used)) return finish();
  const std::vector<TensorView> present = own_gradients();
  for (size_t i = 0; i < present.size(); ++i)
    gradients_[i].is_used = present[i] && (all || gradients_[i].is_used);
  if (!is_in_pass_ && (all || std::any_of(gradients_.begin(), gradients_.end(), is_used)))
    begin_pass();
  finish();
}

void GradientAverager::forget() {
  for (Gradient& state : gradients_) state.is_used = false;
  resend();
}

void GradientAverager::resend() {
  for (Gradient& state : gradients_) state.is_stale = state.has_left;
}

}  // namespace shardstep
