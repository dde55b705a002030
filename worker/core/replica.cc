#include "worker/core/replica.h"

#include <unistd.h>

#include <algorithm>
#include <bit>
#include <cmath>

#include <fmt/format.h>

#include "common/text.h"

namespace shardstep {
namespace {

JobSpec describe_job(const Settings& settings, bool local_frozen, std::vector<TensorSpec> tensors,
                     OptimizerKind optimizer, Model& model) {
  JobSpec spec{.name = settings.job,
               .tensors = std::move(tensors),
               .optimizer = optimizer,
               .world_size = settings.world_size,
               .chunk_bytes = settings.chunk_bytes,
               .timeout_ms = settings.timeout_ms,
               .server_ids = std::vector<uint64_t>(settings.servers.size())};
  for (const Address& server : settings.servers) spec.addresses.push_back(server.str());

  const Groups groups = model.groups();
  for (size_t i = 0; i < spec.tensors.size(); ++i) {
    TensorKind& kind = spec.tensors[i].kind;
    if (kind == TensorKind::Frozen && local_frozen) kind = TensorKind::Local;
    // Another optimizer may train it, so it cannot be local; but this job is unlikely to.
    if (kind == TensorKind::Parameter && groups.of_tensor[i] < 0) kind = TensorKind::Frozen;
  }
  validate(spec);
  const std::vector<TensorView> values = model.values();
  for (size_t i = 0; i < spec.tensors.size(); ++i) {
    if (spec.tensors[i].kind == TensorKind::Local) spec.tensors[i].hash = hash_all(values[i]);
  }
  return spec;
}

/// The core reads and writes by the manifest's sizes, so every view must pass this first.
void check_view(const TensorSpec& tensor, const TensorView& view, bool is_value) {
  const bool widens =
      view.dtype == DType::Float32 || view.dtype == DType::Float16 || view.dtype == DType::BFloat16;
  if (view && view.elements == element_count(tensor) && view.shape.size() <= limits::kDimensions &&
      (is_value ? view.dtype == tensor.dtype : widens)) {
    return;
  }
  throw UsageError(fmt::format(
      "{} was {} {} when the optimizer was made, and now {} {}. {}", quote(tensor.name),
      dtype_name(tensor.dtype), format_shape(tensor.shape),
      is_value ? "it is" : "its gradient or state is",
      view ? fmt::format("{} with {} elements", dtype_name(view.dtype), view.elements) : "gone",
      tensor.kind == TensorKind::Buffer
          ? "Keep buffers at one size, or turn broadcast_buffers off."
          : "Convert and resize the model before making the optimizer."));
}

void check_gradient(const TensorSpec& tensor, const TensorView& gradient) {
  if (tensor.kind == TensorKind::Local) {
    throw UsageError(fmt::format(
        "{} has a gradient, but it was frozen at the start and local_frozen kept it off the "
        "servers. Turn local_frozen off to train it later.",
        quote(tensor.name)));
  }
  check_view(tensor, gradient, false);
}

}  // namespace

Replica::Replica(const Options& options, std::vector<TensorSpec> tensors, OptimizerKind optimizer,
                 Model& model)
    : process_(getpid()),
      settings_(options),
      model_(model),
      spec_(describe_job(settings_, options.local_frozen, std::move(tensors), optimizer, model)),
      placement_(std::make_shared<Placement>(spec_)),
      packer_(placement_),
      pusher_(spec_, packer_, [this](OutgoingChunk chunk) { session_->push(std::move(chunk)); }),
      weight_stamps_(spec_.tensors.size()) {
  checked_groups();
  uint64_t model_bytes = 0;
  for (const Chunk& chunk : placement_->chunks()) model_bytes += chunk.bytes;
  keep_freed_memory(2 * model_bytes);
  session_ = std::make_unique<Session>(settings_, spec_, placement_,
                                       [&model] { model.check_interrupt(); });
  push_weights();
}

Replica::~Replica() {
  // A forked child has the sockets but not their threads, and must leave both alone.
  if (is_forked()) static_cast<void>(session_.release());
}

bool Replica::is_forked() const { return getpid() != process_; }

std::unique_lock<CallMutex> Replica::enter() {
  if (is_forked()) {
    throw UsageError(
        "this optimizer was made in another process, before a fork. Make it inside the process "
        "that trains with it.");
  }
  std::unique_lock lock(mutex_);
  session_->check_open();
  return lock;
}

std::optional<double> Replica::grad_norm() const {
  const double norm = grad_norm_;
  return norm < 0 ? std::nullopt : std::optional(norm);
}

std::string Replica::digest() {
  std::vector<uint64_t> hashes;
  for (const TensorView& value : checked_values()) hashes.push_back(hash_all(value));
  return fmt::format(
      "{:016x}",
      hash_all({.data = hashes.data(), .dtype = DType::Int64, .elements = hashes.size()}));
}

// ---- Between steps
// -------------------------------------------------------------------------------

void Replica::on_gradient(uint32_t tensor, TensorView gradient) {
  if (is_forked()) return;
  const std::lock_guard lock(mutex_);
  if (session_->is_over() || !gradient) return;
  check_gradient(spec_.tensors.at(tensor), gradient);
  requests_.averaged = false;
  requests_.backward_came_after = requests_.max_norm || requests_.loss_scale;
  pusher_.on_gradient(tensor, std::move(gradient), holding_, is_audited(steps_));
}

void Replica::forget_gradients() {
  if (is_forked()) return;
  const std::lock_guard lock(mutex_);
  pusher_.forget();
  requests_ = {};
}

void Replica::clip(double max_norm) {
  const auto lock = enter();
  if (std::isnan(max_norm) || max_norm < 0) {
    throw UsageError(fmt::format("max_norm is {}, and it must be 0 or more.", max_norm));
  }
  requests_.max_norm = std::min(max_norm, requests_.max_norm.value_or(max_norm));
}

void Replica::unscale(double loss_scale) {
  const auto lock = enter();
  if (!std::isnormal(static_cast<float>(loss_scale))) {
    throw UsageError(fmt::format(
        "the loss scale is {}. The gradients have overflowed at every scale.", loss_scale));
  }
  // Once .grad holds the average, the script may look at it or edit it, so it is done for real.
  if (requests_.averaged) model_.scale_gradients(1 / loss_scale);
  requests_.loss_scale = requests_.averaged ? 1 : loss_scale;
}

// ---- Rounds
// --------------------------------------------------------------------------------------

void Replica::take_step(std::optional<int64_t> samples) {
  const auto lock = enter();
  const std::vector<TensorView> values = checked_values();
  Groups groups = checked_groups();
  refuse_edited_weights(values, groups);
  msg::Commit commit = commit_gradients(Operation::Step, model_.gradients(), samples);
  commit.groups = std::move(groups.settings);
  commit.group_of = std::move(groups.of_tensor);
  commit.max_norm = requests_.max_norm.value_or(-1);

  std::vector<TensorView> buffer_values(values.size());
  for (size_t i = 0; i < values.size(); ++i) {
    if (spec_.tensors[i].kind == TensorKind::Buffer) buffer_values[i] = values[i];
  }
  std::vector<OutgoingChunk> buffers = pack_all(buffer_values, commit);
  if (rank() == 0) {
    for (OutgoingChunk& chunk : std::exchange(buffers, {})) session_->push(std::move(chunk));
  }

  const Requests requests = std::exchange(requests_, {});
  const msg::Done done = update_values(std::move(commit), std::move(buffers), values);
  pusher_.forget();
  record_step(done, requests.loss_scale.has_value());
  if (requests.max_norm && skipped_) grad_norm_ = INFINITY;
  // Stock clipping shrinks .grad itself, which shows in a loop that does not zero it.
  if (done.clip_factor < 1) model_.scale_gradients(done.clip_factor);
}

void Replica::average_gradients(std::optional<int64_t> samples) {
  const auto lock = enter();
  if (requests_.max_norm) {
    throw UsageError("call average_gradients() before clip_grad_norm_(), not after it.");
  }
  std::vector<TensorView> gradients = model_.gradients();
  msg::Commit commit = commit_gradients(Operation::Average, gradients, samples);
  run_round(std::move(commit), {}, [&](const IncomingChunk& chunk) {
    packer_.for_each_changed(chunk, [&](const Segment& segment) {
      TensorView& gradient = gradients[segment.tensor];
      if (!gradient) {
        gradient = model_.create_gradient(segment.tensor);
        check_gradient(spec_.tensors[segment.tensor], gradient);
      }
      packer_.unpack(chunk, segment, gradient);
    });
  });
  pusher_.forget();
  requests_.averaged = true;
  if (requests_.loss_scale) requests_.loss_scale = 1;
}

void Replica::push_weights() {
  const auto lock = enter();
  const std::vector<TensorView> values = checked_values();
  msg::Commit commit = new_commit(Operation::SetWeights);
  if (rank() == 0) {
    for (OutgoingChunk& chunk : pack_all(values, commit)) session_->push(std::move(chunk));
  }
  update_values(std::move(commit), {}, values);
  if (rank() != 0) return;
  for (size_t i = 0; i < values.size(); ++i)
    weight_stamps_[i] = Stamp(values[i], is_audited(steps_));
}

void Replica::join() {
  const auto lock = enter();
  const std::vector<TensorView> values = checked_values();
  refuse_edited_weights(values, checked_groups());
  follow_others(Operation::Join, values);
}

void Replica::close() {
  if (closed_) return;
  const auto lock = enter();
  follow_others(Operation::Close, checked_values());
  closed_ = true;
  pusher_.forget();
}

void Replica::follow_others(Operation until, std::span<const TensorView> values) {
  for (;;) {
    msg::Commit commit;
    commit.operation = until;
    const msg::Done done = update_values(std::move(commit), {}, values);
    if (done.operation == until) return;
    if (done.operation == Operation::Step) record_step(done, true);
  }
}

void Replica::abandon(const std::string& did) noexcept {
  if (is_forked()) return;
  // A thread that is waiting in a call holds the lock, and leaving must not wait for it.
  if (const std::unique_lock lock(mutex_, std::try_to_lock); lock) {
    session_->abandon(did);
    pusher_.forget();
  }
}

std::vector<uint64_t> Replica::read_state(
    const std::function<TensorView(uint32_t, size_t)>& create) {
  const auto lock = enter();
  StateIndex index;
  const auto names = state_array_names(spec_.optimizer);
  for (size_t array = 0; array < kStateArrays && !names[array].empty(); ++array) {
    std::vector<TensorView> views(spec_.tensors.size());
    const auto view_of = [&](uint32_t tensor) -> const TensorView& {
      if (!views[tensor])
        check_view(spec_.tensors[tensor], views[tensor] = create(tensor, array), false);
      return views[tensor];
    };
    const msg::Done done =
        session_->fetch({.array = static_cast<int>(array)}, [&](const IncomingChunk& chunk) {
          packer_.for_each_changed(chunk, [&](const Segment& segment) {
            packer_.unpack(chunk, segment, view_of(segment.tensor));
          });
        });
    expect(done.index && done.index->arrays.size() == views.size() &&
               done.index->steps.size() == views.size(),
           "the optimizer state does not fit the job");
    index = *done.index;
    // An empty tensor has state too, though it is in no chunk.
    for (uint32_t tensor = 0; tensor < views.size(); ++tensor) {
      if (has_array(index.arrays[tensor], array)) view_of(tensor);
    }
  }
  return index.steps;
}

void Replica::write_state(const OptimizerState& state) {
  const auto lock = enter();
  StateIndex index{.steps = state.steps, .arrays = std::vector<uint8_t>(spec_.tensors.size())};
  for (size_t array = 0; array < kStateArrays; ++array) {
    for (size_t i = 0; i < spec_.tensors.size(); ++i) {
      if (!state.arrays[array].at(i) || spec_.tensors[i].kind == TensorKind::Local) continue;
      check_view(spec_.tensors[i], state.arrays[array][i], false);
      index.arrays[i] |= 1U << array;
    }
  }
  for (size_t array = 0; array < kStateArrays; ++array) {
    msg::Commit commit = new_commit(Operation::SetState);
    commit.array = static_cast<uint8_t>(array);
    commit.index = std::make_unique<StateIndex>(index);
    if (rank() == 0) {
      for (auto& chunk : pack_all(state.arrays[array], commit)) session_->push(std::move(chunk));
    }
    run_round(std::move(commit), {}, [](const IncomingChunk&) {});
  }
}

// ---- Parts of a round
// ----------------------------------------------------------------------------

std::vector<TensorView> Replica::checked_values() {
  std::vector<TensorView> values = model_.values();
  for (size_t i = 0; i < spec_.tensors.size(); ++i)
    check_view(spec_.tensors[i], values.at(i), true);
  return values;
}

Groups Replica::checked_groups() {
  Groups groups = model_.groups();
  for (Hyperparameters& settings : groups.settings) validate(settings);
  for (size_t i = 0; i < spec_.tensors.size(); ++i) {
    if (spec_.tensors[i].kind == TensorKind::Local) groups.of_tensor.at(i) = -1;
  }
  return groups;
}

msg::Commit Replica::new_commit(Operation operation) const {
  msg::Commit commit;
  commit.operation = operation;
  commit.revisions.resize(placement_->chunks().size());
  commit.present.resize(spec_.tensors.size());
  return commit;
}

msg::Commit Replica::commit_gradients(Operation operation, std::span<const TensorView> gradients,
                                      std::optional<int64_t> samples) {
  if (samples.value_or(0) < 0) {
    throw UsageError(fmt::format("samples is {}, and it must be 0 or more.", samples.value_or(0)));
  }
  if (requests_.backward_came_after) {
    throw UsageError(
        "backward ran after clip_grad_norm_() or unscale_(), which act on the whole averaged "
        "gradient at the step. Call them once, after the last backward.");
  }
  for (size_t i = 0; i < gradients.size(); ++i) {
    if (gradients[i]) check_gradient(spec_.tensors.at(i), gradients[i]);
  }
  msg::Commit commit = new_commit(operation);
  commit.averaged = requests_.averaged;
  commit.samples = samples.value_or(-1);
  commit.loss_scale = requests_.loss_scale.value_or(1);
  pusher_.complete(gradients, commit);
  return commit;
}

std::vector<OutgoingChunk> Replica::pack_all(std::span<const TensorView> tensors,
                                             msg::Commit& commit) {
  std::vector<OutgoingChunk> chunks;
  for (size_t tensor = 0; tensor < tensors.size(); ++tensor) {
    if (!tensors[tensor]) continue;
    commit.present[tensor] = 1;
    for (const uint32_t chunk : placement_->of_tensor(tensor)) {
      if (commit.revisions[chunk] != 0) continue;
      commit.revisions[chunk] = pusher_.next_revision();
      chunks.push_back({chunk, commit.revisions[chunk], packer_.pack(chunk, tensors)});
    }
  }
  return chunks;
}

msg::Done Replica::run_round(msg::Commit commit, std::vector<OutgoingChunk> buffers,
                             const Session::OnChunk& on_chunk) {
  msg::Done done = session_->commit(std::move(commit), std::move(buffers), on_chunk);
  pusher_.start_round();
  return done;
}

msg::Done Replica::update_values(msg::Commit commit, std::vector<OutgoingChunk> buffers,
                                 std::span<const TensorView> values) {
  std::vector<uint32_t> written;
  msg::Done done =
      run_round(std::move(commit), std::move(buffers), [&](const IncomingChunk& chunk) {
        packer_.for_each_changed(chunk, [&](const Segment& segment) {
          packer_.unpack(chunk, segment, values[segment.tensor]);
          // DDP leaves buffers' version counts alone, so that an earlier forward stays usable.
          if (segment.first == 0 && spec_.tensors[segment.tensor].kind != TensorKind::Buffer) {
            written.push_back(segment.tensor);
          }
        });
      });
  if (done.operation == Operation::Step) ++steps_;
  if (written.empty()) return done;
  model_.mark_written(written);
  const std::vector<TensorView> marked = checked_values();
  for (const uint32_t i : written) weight_stamps_[i] = Stamp(marked[i], is_audited(steps_));
  return done;
}

void Replica::record_step(const msg::Done& done, bool overflow_is_expected) {
  skipped_ = !done.skipped.empty();
  grad_norm_ = done.grad_norm;
  // DDP would have applied it, so say so: at the 1st, 2nd, 4th, 8th time and so on.
  if (skipped_ && !overflow_is_expected && std::has_single_bit(++unexpected_skips_)) {
    say(fmt::format("{}: step {} was skipped, because {}. Steps skipped so far: {}.",
                    job_label(spec_), steps_ - 1, printable(done.skipped), unexpected_skips_));
  }
}

// The next weights from the servers would overwrite an edit. A parameter that was only put back as
// it was, after evaluating with averaged weights say, is fine, so the servers' copy has the last
// word.
void Replica::refuse_edited_weights(std::span<const TensorView> values, const Groups& groups) {
  std::vector<bool> suspect(values.size());
  for (size_t i = 0; i < values.size(); ++i) {
    if (groups.of_tensor[i] < 0 || values[i].elements == 0) continue;
    suspect[i] = !weight_stamps_[i].matches(values[i]);
    if (!suspect[i]) weight_stamps_[i].relax();
  }
  if (std::find(suspect.begin(), suspect.end(), true) == suspect.end()) return;

  size_t edited = values.size();
  session_->fetch({}, [&](const IncomingChunk& chunk) {
    packer_.for_each_changed(chunk, [&](const Segment& segment) {
      if (suspect[segment.tensor] && !packer_.matches(chunk, segment, values[segment.tensor])) {
        edited = std::min<size_t>(edited, segment.tensor);
      }
    });
  });
  if (edited < values.size()) {
    throw UsageError(fmt::format(
        "{} was edited on rank {} after the optimizer was made, and the servers' weights would "
        "overwrite the edit. Load weights before making the optimizer, or call "
        "optimizer.job.push_weights() on every rank after editing them.",
        quote(spec_.tensors[edited].name), rank()));
  }
  for (size_t i = 0; i < values.size(); ++i) {
    if (suspect[i]) weight_stamps_[i] = Stamp(values[i], false);
  }
}

}  // namespace shardstep
