#include "worker/core/replica.h"

#include <unistd.h>

#include <algorithm>
#include <bit>
#include <cmath>

#include <fmt/format.h>

#include "common/text.h"
#include "worker/core/job_checks.h"
#include "worker/core/staged_packer.h"
#include "worker/core/test_device.h"

namespace shardstep {
namespace {

std::unique_ptr<Packer> make_packer(const Settings& settings, int device,
                                    const std::shared_ptr<const Placement>& placement) {
  if (device >= 0) return std::make_unique<StagedPacker>(placement, open_cuda_device(device));
  if (!settings.test_device_seed) return std::make_unique<HostPacker>(placement);
  static std::once_flag warned;
  std::call_once(
      warned, say,
      "SHARDSTEP_TEST_DEVICE is set, so tensors take a slow path that is only for tests.");
  return std::make_unique<StagedPacker>(
      placement, std::make_shared<TestDevice>(*settings.test_device_seed + settings.rank));
}

}  // namespace

Replica::Replica(const Options& options, std::vector<TensorSpec> tensors, OptimizerKind optimizer,
                 Model& model)
    : process_(getpid()),
      settings_(options),
      neighbours_(settings_),
      model_(model),
      spec_(describe_job(settings_, options.local_frozen, std::move(tensors), optimizer,
                         model.groups())),
      device_(model.values().front().device),
      placement_(std::make_shared<Placement>(spec_)),
      send_([this](OutgoingChunk chunk) { session_->push(std::move(chunk)); }),
      packer_(make_packer(settings_, device_, placement_)),
      state_packer_(placement_),
      pusher_(spec_, *packer_, send_),
      guard_(spec_, *packer_, neighbours_),
      script_(spec_, model) {
  const std::vector<TensorView> values = checked_values();
  check_no_overlap(spec_, values);
  guard_.claim(values, checked_groups());
  for (size_t i = 0; i < values.size(); ++i) {
    if (spec_.tensors[i].kind != TensorKind::Local) continue;
    spec_.tensors[i].hash = hash_all(packer_->whole_on_host(values[i]));
  }
  uint64_t model_bytes = 0;
  for (const Chunk& chunk : placement_->chunks()) model_bytes += chunk.bytes;
  keep_freed_memory(2 * model_bytes);

  start();
}

void Replica::start() {
  msg::Attach request;
  request.spec = std::make_unique<JobSpec>(spec_);
  request.rank = settings_.rank;
  request.groups = script_.first_groups();
  session_ = std::make_unique<Session>(
      settings_, std::move(request), placement_,
      Session::Hooks{[this] { model_.check_interrupt(); },
                     [this] { return script_.report(checked_groups(), true); }});

  const msg::Started& started = session_->start();
  resumed_ = started.origin == Origin::Resumed;
  if (resumed_) {
    steps_ = static_cast<int64_t>(started.progress->steps);
    say(fmt::format("{}: rank {} resumes from the checkpoint of step {}.", job_label(spec_), rank(),
                    step()));
    pull_weights(false);
    return script_.resume(*started.progress);
  }
  if (started.origin == Origin::Imported && rank() == 0) {
    say(job_label(spec_) + " starts from its imported weights.");
    pull_weights(true);
  }
  push_weights();
}

void Replica::pull_weights(bool imported) {
  const std::vector<TensorView> values = checked_values();
  session_->fetch({}, [&](IncomingChunk chunk) {
    for (const Segment& segment : placement_->chunks()[chunk.data.chunk].segments) {
      if (imported && spec_.tensors[segment.tensor].transient)
        chunk.data.unchanged.push_back(segment.tensor);
    }
    packer_->unpack(chunk, values);
  });
  packer_->finish_unpacking();
  for (size_t i = 0; i < values.size(); ++i) guard_.accept(i, values[i], steps_);
}

Replica::~Replica() {
  // A forked child has the sockets and streams but not their threads, and must leave all alone.
  if (!is_forked()) return;
  static_cast<void>(session_.release());
  static_cast<void>(packer_.release());
}

bool Replica::is_forked() const { return getpid() != process_; }

std::unique_lock<CallMutex> Replica::lock_in_parent() {
  if (is_forked()) {
    throw UsageError(
        "this optimizer was made in another process, before a fork. Make it inside the process "
        "that trains with it.");
  }
  return std::unique_lock(mutex_);
}

std::unique_lock<CallMutex> Replica::enter() {
  auto lock = lock_in_parent();
  session_->check_open();
  return lock;
}

std::optional<double> Replica::grad_norm() const {
  const double norm = grad_norm_;
  return norm < 0 ? std::nullopt : std::optional(norm);
}

std::string Replica::digest() {
  const auto lock = lock_in_parent();
  std::vector<uint64_t> hashes;
  for (const TensorView& value : checked_values()) {
    hashes.push_back(hash_all(packer_->whole_on_host(value)));
  }
  return fmt::format(
      "{:016x}",
      hash_all({.data = hashes.data(), .dtype = DType::Int64, .elements = hashes.size()}));
}

// ---- Between steps ----

void Replica::before_gradient(uint32_t tensor, const TensorView& gradient) {
  if (is_forked()) return;
  const std::lock_guard lock(mutex_);
  if (session_->is_over()) return;
  if (gradient) check_gradient(spec_.tensors.at(tensor), gradient, device_);
  // The script has given up a batch through the model's zero_grad().
  if (pusher_.before_gradient(tensor, gradient)) requests_ = {};
}

void Replica::on_gradient(uint32_t tensor, TensorView gradient) {
  if (is_forked()) return;
  const std::lock_guard lock(mutex_);
  if (session_->is_over() || !gradient) return;
  check_gradient(spec_.tensors.at(tensor), gradient, device_);
  requests_.averaged = false;
  requests_.overflowed = -1;
  requests_.backward_came_after = requests_.max_norm || requests_.loss_scale;
  pusher_.on_gradient(tensor, std::move(gradient), holding_, steps_);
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

// ---- Rounds ----

void Replica::take_step(std::optional<int64_t> samples) {
  const auto lock = enter();
  const std::vector<TensorView> values = checked_values();
  Groups groups = checked_groups();
  guard_.check(values, groups, *session_);
  script_.end_resumption();
  auto report = std::make_unique<msg::Report>(script_.report(groups, false));
  msg::Commit commit = commit_gradients(Operation::Step, model_.gradients(), samples);
  commit.report = std::move(report);
  commit.groups = std::move(groups.settings);
  commit.group_of = std::move(groups.of_tensor);
  commit.max_norm = requests_.max_norm.value_or(-1);
  // A scaler must back off even if clipping by value has hidden the overflow.
  if (requests_.loss_scale && commit.non_finite < 0) commit.non_finite = requests_.overflowed;

  std::vector<TensorView> buffer_values(values.size());
  for (size_t i = 0; i < values.size(); ++i) {
    if (spec_.tensors[i].kind == TensorKind::Buffer) buffer_values[i] = values[i];
  }
  std::vector<OutgoingChunk> buffers;
  const auto keep = [&](OutgoingChunk chunk) { buffers.push_back(std::move(chunk)); };
  pack_all(*packer_, buffer_values, commit, rank() == 0 ? send_ : keep);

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
    for (const Segment& segment : packer_->changed_segments(chunk)) {
      if (!all_finite({chunk.payload.at<float>(segment.offset), segment.count})) {
        requests_.overflowed = static_cast<int32_t>(segment.tensor);
      }
      TensorView& gradient = gradients[segment.tensor];
      if (gradient) continue;
      gradient = model_.create_gradient(segment.tensor);
      check_gradient(spec_.tensors[segment.tensor], gradient, device_);
    }
    packer_->unpack(chunk, gradients);
  });
  pusher_.forget();
  requests_.averaged = true;
  if (requests_.loss_scale) requests_.loss_scale = 1;
}

void Replica::push_weights() {
  const auto lock = enter();
  const std::vector<TensorView> values = checked_values();
  msg::Commit commit = new_commit(Operation::SetWeights);
  if (rank() == 0) pack_all(*packer_, values, commit, send_);
  update_values(std::move(commit), {}, values);
  if (rank() != 0) return;
  for (size_t i = 0; i < values.size(); ++i) guard_.accept(i, values[i], steps_);
}

void Replica::checkpoint() {
  const auto lock = enter();
  guard_.check(checked_values(), checked_groups(), *session_);
  session_->checkpoint();
}

void Replica::register_state(const std::string& name, ScriptState::Save save,
                             ScriptState::Load load) {
  const auto lock = enter();
  script_.add(name, std::move(save), load);
}

void Replica::join() {
  const auto lock = enter();
  const std::vector<TensorView> values = checked_values();
  guard_.check(values, checked_groups(), *session_);
  if (world_size() > 1 && neighbours_.has_sibling()) {
    throw UsageError(
        "join() cannot follow two optimizers at once: the other ranks would wait for the second "
        "for ever. Give every rank the same number of steps, or close() the other optimizer "
        "first.");
  }
  follow_others(Operation::Join, values);
}

void Replica::close() {
  if (closed_) return;
  const auto lock = enter();
  follow_others(Operation::Close, checked_values());
  closed_ = true;
  neighbours_.leave();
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
    neighbours_.leave();
    pusher_.forget();
  }
}

std::vector<uint64_t> Replica::read_state(const CreateState& create) {
  const auto lock = enter();
  return fetch_state(spec_, *session_, state_packer_, create);
}

void Replica::write_state(const OptimizerState& state) {
  const auto lock = enter();
  const StateIndex index = state.checked_index(spec_);
  for (size_t array = 0; array < kStateArrays; ++array) {
    msg::Commit commit = new_commit(Operation::SetState);
    commit.array = static_cast<uint8_t>(array);
    commit.index = std::make_unique<StateIndex>(index);
    if (rank() == 0) pack_all(state_packer_, state.arrays[array], commit, send_);
    run_round(std::move(commit), {}, [](const IncomingChunk&) {});
  }
}

// ---- Parts of a round ----

std::vector<TensorView> Replica::checked_values() {
  std::vector<TensorView> values = model_.values();
  for (size_t i = 0; i < spec_.tensors.size(); ++i) {
    check_value(spec_.tensors[i], values.at(i), device_);
  }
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
    if (gradients[i]) check_gradient(spec_.tensors.at(i), gradients[i], device_);
  }
  msg::Commit commit = new_commit(operation);
  commit.averaged = requests_.averaged;
  commit.samples = samples.value_or(-1);
  commit.loss_scale = requests_.loss_scale.value_or(1);
  pusher_.complete(gradients, commit);
  return commit;
}

void Replica::pack_all(Packer& packer, std::span<const TensorView> tensors, msg::Commit& commit,
                       const Packer::Send& send) {
  for (size_t tensor = 0; tensor < tensors.size(); ++tensor) {
    if (!tensors[tensor]) continue;
    commit.present[tensor] = 1;
    for (const uint32_t chunk : placement_->of_tensor(tensor)) {
      if (commit.revisions[chunk] != 0) continue;
      commit.revisions[chunk] = pusher_.next_revision();
      packer.pack(chunk, commit.revisions[chunk], tensors, send);
    }
  }
  packer.flush();
}

msg::Done Replica::run_round(msg::Commit commit, std::vector<OutgoingChunk> buffers,
                             const Session::OnChunk& on_chunk) {
  if (!commit.report) {
    commit.report = std::make_unique<msg::Report>(script_.report(checked_groups(), false));
  }
  packer_->flush();  // A push that came after the commit would count towards the next round.
  msg::Done done;
  try {
    done = session_->commit(std::move(commit), std::move(buffers), on_chunk);
  } catch (...) {
    packer_->finish_unpacking();  // The program may free the tensors now.
    neighbours_.leave();
    throw;
  }
  packer_->finish_unpacking();
  pusher_.start_round();
  return done;
}

msg::Done Replica::update_values(msg::Commit commit, std::vector<OutgoingChunk> buffers,
                                 std::span<const TensorView> values) {
  std::vector<uint32_t> written;
  msg::Done done =
      run_round(std::move(commit), std::move(buffers), [&](const IncomingChunk& chunk) {
        packer_->unpack(chunk, values);
        // DDP leaves buffers' version counts alone, so that an earlier forward stays usable.
        if (placement_->chunks()[chunk.data.chunk].is_buffer) return;
        for (const Segment& segment : packer_->changed_segments(chunk)) {
          if (segment.first == 0) written.push_back(segment.tensor);
        }
      });
  if (done.operation == Operation::Step) ++steps_;
  if (written.empty()) return done;
  model_.mark_written(written);
  const std::vector<TensorView> marked = checked_values();
  for (const uint32_t i : written) guard_.accept(i, marked[i], steps_);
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

}  // namespace shardstep
