#include "server/store/sync_store.h"

#include <algorithm>

#include <fmt/format.h>

#include "server/protocol/decision.h"
#include "server/protocol/message_checks.h"
#include "server/store/publish.h"

namespace shardstep {
namespace {

constexpr unsigned kEmaBit = 1U << kEmaArray;

/// As in RoundPlan. A tensor has no average of its own until a step changes it.
std::vector<RoundPlan::EmaStart> ema_starts(const JobSpec& spec, const msg::Decision& decision,
                                            const StateIndex& index) {
  if (spec.ema_decay == 0 || decision.operation != Operation::Step) return {};
  std::vector<RoundPlan::EmaStart> starts(spec.tensors.size());
  for (size_t i = 0; i < starts.size(); ++i) {
    const TensorSpec& tensor = spec.tensors[i];
    if (has_array(index.arrays[i], kEmaArray)) {
      starts[i] = RoundPlan::EmaStart::kStored;
    } else if (tensor.kind == TensorKind::Buffer || settings_for(decision, i) != nullptr) {
      starts[i] = RoundPlan::EmaStart::kWeights;
    }
    if (wire_dtype(tensor) != DType::Float32) starts[i] = RoundPlan::EmaStart::kNone;
  }
  return starts;
}

}  // namespace

SyncStore::SyncStore(const ShardContext& context, RowStore& rows, std::function<void()> on_version)
    : context_(context),
      spec_(context.spec),
      rows_(rows),
      on_version_(std::move(on_version)),
      contents_(context.layout.chunk_ids().size(), spec_.tensors.size()),
      fetches_(context, rows),
      staging_(contents_.values.size(), staged_slots(spec_)),
      averages_(contents_.values.size()) {}

void SyncStore::install(ShardContents contents, bool created) {
  expect(round_ == 0 && !plan_, "a checkpoint was loaded into a running job");
  contents_ = std::move(contents);
  created_ = created;
}

ShardContents SyncStore::take_contents() {
  restore_point_.reset();
  return std::exchange(contents_, ShardContents(contents_.values.size(), spec_.tensors.size()));
}

void SyncStore::adopt(ShardContents snapshot, bool keep, const std::vector<uint32_t>& seats) {
  if (keep) restore_point_.emplace(version_, std::move(contents_));
  contents_ = std::move(snapshot);
  ++version_;
  if (!savepoints_.empty()) add_savepoint(savepoints_.back().published);
  context_.backups.await([this, seats] {
    msg::Done done;
    done.round = round_;
    for (const uint32_t seat : seats) context_.tell(seat, done);
  });
  on_version_();
}

const ShardContents* SyncStore::contents(uint64_t version) const {
  if (restore_point_ && restore_point_->first == version) return &restore_point_->second;
  if (is_provisional_ && base_) return version == version_ ? &*base_ : nullptr;
  const bool changing = plan_ && makes_version(plan_->decision.operation);
  return version == version_ && !changing ? &contents_ : nullptr;
}

std::string SyncStore::waiting_for() const {
  if (const BackupLinks::Link* backup = context_.backups.late())
    return fmt::format("the round is on its way to the backup on {}",
                       context_.out.address_at(backup->place));
  if (!plan_) return {};
  if (const auto slot = staging_.late_slot()) {
    if (*slot >= spec_.world_size)
      return fmt::format("the sum of host {} is still on its way", *slot - spec_.world_size);
    return fmt::format("the gradient of {} {} is still on its way",
                       is_open(spec_) ? "slot" : "rank", *slot);
  }
  return phase_ == Phase::kAwaitingNorm || is_provisional_ ? "" : "the step is being applied";
}

// ---- From workers ----

void SyncStore::on_worker_message(uint32_t seat, uint64_t /*identity*/, Message& message) {
  if (const auto* push = message.as<msg::Push>()) {
    on_push(seat, *push, message.payload());
  } else if (const auto* rows = message.as<msg::PushRows>()) {
    if (counts(seat, rows->slot, rows->round)) {
      staged_rows_[rows->slot].add(context_.layout, *rows, message.payload());
      start_rows();
    }
  } else if (const auto* flush = message.as<msg::Flush>()) {
    msg::Done done;
    done.round = flush->round;
    context_.tell(seat, std::move(done));
  } else {
    const auto* fetch = message.as<msg::Fetch>();
    expect(fetch != nullptr, "a worker sent a message that is not for a shard");
    if (fetch->repeats) return repeat_round(seat, *fetch);
    fetches_.add(seat, *fetch);
    if ((!plan_ || is_provisional_) && !awaits_backups_)
      fetches_.serve(round_, *contents(version_), last_outcome_);
  }
}

void SyncStore::on_push(uint32_t seat, const msg::Push& push, const Bytes& payload) {
  const uint32_t index = checked_chunk(context_.layout, push, payload).index_in_shard;
  const bool is_host_sum = push.slot >= spec_.world_size && push.slot < staged_slots(spec_);
  if (!counts(seat, is_host_sum ? seat : push.slot, push.round)) return;
  // The slot has been leased again, and the coordinator's word of that is still to come.
  if (is_provisional_ && push.attempt > plan_->decision.contributions[push.slot].attempt)
    withdraw();
  if (staging_.add(index, push.slot, push, payload)) start_chunk(index);
}

bool SyncStore::counts(uint32_t seat, uint32_t slot, uint64_t round) const {
  expect(round <= round_, "a push is for a round that has not begun");
  expect(is_open(spec_) || is_host_seat(spec_, seat) ? slot < spec_.world_size : slot == seat,
         "a push is for the wrong slot");
  // A superseded push, or one for a skipped step, may arrive after its round is over.
  return round == round_;
}

// ---- A round ----

void SyncStore::on_fold(msg::Fold fold) {
  if (fold.round < round_) return;
  withdraw();
  expect(spec_.mode == Mode::Elastic && fold.round == round_ && !plan_, "a fold is out of turn");
  check_contributions(spec_, contents_.values.size(), fold.contributions, spec_.world_size);
  folder_.add(std::move(fold));
}

void SyncStore::on_decision(msg::Decision decision) {
  if (decision.round < round_) return;
  if (is_provisional_ && !decision.provisional &&
      decision.contributions == plan_->decision.contributions) {
    return confirm(decision.keep);
  }
  withdraw();
  expect(decision.round == round_ && phase_ == Phase::kCollecting, "a decision is out of turn");
  check_decision(spec_, contents_.values.size(), decision);
  if (!decision.provisional || !staging_.outdates(decision)) begin_round(std::move(decision));
}

void SyncStore::begin_round(msg::Decision decision) {
  // Every shard and backup has finished the round before, or this one would not be decided.
  if (savepoints_.size() > 1) savepoints_.erase(savepoints_.begin());
  forwarded_.clear();
  outcome_ = {};
  outcome_.round = round_;
  outcome_.operation = decision.operation;
  outcome_.skipped = decision.skip;
  outcome_.resized_buffers = std::exchange(decision.resized_buffers, {});
  outcome_.wants_snapshot = decision.wants_snapshot;
  outcome_.metrics = std::exchange(decision.metrics, {});
  outcome_.is_moving = decision.is_moving;
  if (followed_) outcome_ = followed_->outcome;
  is_provisional_ = decision.provisional;
  // Every slot was computed from this version, so every shard has it, and none will go further
  // back.
  if (is_provisional_) restore_point_.reset();
  if (decision.keep) keep_version(contents_);
  auto starts = ema_starts(spec_, decision, contents_.index);
  plan_ = std::make_shared<RoundPlan>(RoundPlan{
      context_.layout.placement, context_.layout.pool, std::move(decision),
      context_.layout.outbound, std::move(starts), static_cast<float>(1 - spec_.ema_decay),
      spec_.codec == Codec::None ? std::vector<uint64_t>() : contents_.index.steps});
  // Unless `base_` is to be the restore point, it would be a third version.
  guesses_no_clip_ = clipping() && plan_->decision.may_guess && !last_step_was_clipped_ &&
                     (is_provisional_ || plan_->decision.keep);
  if (is_provisional_ || guesses_no_clip_) base_ = contents_;
  awaits_rows_ = rows_.any() && makes_version(outcome_.operation) && outcome_.skipped.empty();
  if (awaits_rows_)
    row_update_ = std::make_shared<RowUpdate>(RowUpdate{.plan = plan_, .index = contents_.index});
  advance_state(plan_->decision);
  fetches_.begin_step(round_);
  phase_ = clipping() ? Phase::kMeasuring : Phase::kApplying;
  squares_ = {};
  // One more, so that the round cannot end before all have been started and it is confirmed.
  unfinished_ = contents_.values.size() + (awaits_rows_ ? 1 : 0) + 1;
  if (followed_) {
    for (uint32_t index = 0; index < contents_.values.size(); ++index) start_followed_chunk(index);
  } else {
    for (const uint32_t index : staging_.decide(plan_->decision)) start_chunk(index);
  }
  if (!is_provisional_) confirm(false);
}

void SyncStore::keep_version(const ShardContents& contents) {
  restore_point_.emplace(version_, contents);
  rows_.keep_version();
}

void SyncStore::confirm(bool keep) {
  if (keep && base_) keep_version(*base_);
  is_provisional_ = false;
  start_rows();
  finish_one();
}

void SyncStore::withdraw() {
  if (!is_provisional_ || !base_) return;
  contents_ = std::move(*base_);
  std::fill(averages_.begin(), averages_.end(), Bytes());
  staging_.undecide();
  end_plan();
}

void SyncStore::end_plan() {
  phase_ = Phase::kCollecting;
  plan_.reset();
  base_.reset();
  row_update_.reset();
  behind_folder_.clear();
  is_provisional_ = awaits_rows_ = false;
}

bool SyncStore::clipping() const {
  const msg::Decision& decision = plan_->decision;
  return decision.operation == Operation::Step && decision.skip.empty() && decision.max_norm >= 0 &&
         !followed_;
}

void SyncStore::advance_state(const msg::Decision& decision) {
  StateIndex& index = contents_.index;
  rules_.assign(spec_.tensors.size(), std::nullopt);
  for (size_t tensor = 0; tensor < rules_.size(); ++tensor) {
    if (const Hyperparameters* settings = settings_for(decision, tensor)) {
      rules_[tensor] =
          make_rule(spec_.optimizer, *settings, index.steps[tensor] + 1, index.arrays[tensor]);
    }
    // A table's state is never the script's to set.
    if (decision.operation == Operation::SetState &&
        spec_.tensors[tensor].kind != TensorKind::Table) {
      index.steps[tensor] = decision.index->steps[tensor];
      index.arrays[tensor] =
          (index.arrays[tensor] & kEmaBit) | (decision.index->arrays[tensor] & (kEmaBit - 1));
    }
    if (!plan_->ema_starts.empty() && plan_->ema_starts[tensor] != RoundPlan::EmaStart::kNone)
      index.arrays[tensor] |= kEmaBit;
  }
  count_updates(spec_, decision, index);
}

ChunkTask SyncStore::make_task(ChunkTask::Kind kind, uint32_t index) {
  expect((kind == ChunkTask::Kind::kAdopt && plan_->ema_starts.empty()) ||
             !contents_.values[index].weights.empty(),
         "a step came before the initial weights");
  ChunkTask task{.kind = kind,
                 .chunk = context_.layout.chunk_ids()[index],
                 .plan = plan_,
                 // A checkpoint may read the version meanwhile, unless the round makes a new one.
                 .values = kind == ChunkTask::Kind::kAverage
                               ? contents_.values[index]
                               : std::exchange(contents_.values[index], {}),
                 .average = std::exchange(averages_[index], {}),
                 .clip_factor = outcome_.clip_factor};
  if (!task.steps()) return task;
  for (const Segment& segment : task.layout().segments)
    task.rules.push_back(rules_[segment.tensor]);
  return task;
}

void SyncStore::pass_over(uint32_t index) {
  const msg::Decision& decision = plan_->decision;
  if (decision.operation == Operation::SetState)
    contents_.values[index].state.at(decision.array) = {};
  if (!plan_->moves_ema(context_.layout.chunk(index))) return finish_one();
  context_.run(make_task(ChunkTask::Kind::kUpdateEma, index));
}

void SyncStore::start_chunk(uint32_t index) {
  using Kind = ChunkTask::Kind;
  const msg::Decision& decision = plan_->decision;
  if (folder_.is_busy(index)) return void(behind_folder_.insert(index));
  std::vector<Bytes> inputs = staging_.take(index, decision);
  Bytes folded = decision.skip.empty() ? folder_.sum(index) : Bytes();
  if (!is_provisional_) folder_.release(index);
  if (folded.empty() && std::all_of(inputs.begin(), inputs.end(), std::mem_fn(&Bytes::empty)))
    return pass_over(index);
  Kind kind = Kind::kAdopt;
  if (!context_.layout.chunk(index).is_buffer) {
    if (decision.operation == Operation::Average) kind = Kind::kAverage;
    if (decision.operation == Operation::Step) kind = clipping() ? Kind::kMeasure : Kind::kStep;
    if (guesses_no_clip_) kind = Kind::kMeasureAndStep;
  }
  expect(kind != Kind::kAdopt || (!inputs.empty() && !inputs.front().empty()),
         "values came from the wrong slot");
  if (kind == Kind::kAdopt) forward_sum(index, inputs.front());
  ChunkTask task = make_task(kind, index);
  task.keeps_sum = kind == Kind::kStep && forwards();
  task.inputs = std::move(inputs);
  task.folded = std::move(folded);
  context_.run(std::move(task));
}

void SyncStore::start_rows() {
  if (!awaits_rows_ || is_provisional_) return;
  const auto contributions = of_slots(plan_->decision);
  for (const msg::Contribution& slot : contributions) {
    if (!followed_ && !staged_rows_[slot.slot].has_all_of(slot.attempt)) return;
  }
  awaits_rows_ = false;
  for (uint32_t i = 0; i < contributions.size(); ++i) {
    row_update_->inputs.push_back(followed_ ? std::move(followed_->rows[i])
                                            : staged_rows_[contributions[i].slot].take());
  }
  if (forwards()) forward_rows();
  if (!clipping()) return apply_rows();
  rows_.measure(row_update_, [this] {
    squares_.add(row_update_->squares);
    finish_one();
  });
}

void SyncStore::apply_rows() {
  rows_.apply(row_update_, outcome_.clip_factor, [this] { finish_one(); });
  if (outcome_.operation == Operation::SetWeights)
    rows_.set_current(plan_->decision.contributions.front().slot);
}

void SyncStore::on_task_done(ChunkTask task) {
  const bool is_fold = task.kind == ChunkTask::Kind::kFold;
  if (!is_fold && task.plan != plan_) return;  // It was withdrawn.
  task.check(spec_);
  const uint32_t index = task.layout().index_in_shard;
  if (is_fold) {
    folder_.on_task_done(std::move(task));
    if (behind_folder_.erase(index) > 0) start_chunk(index);
    return;
  }
  if (!task.average.empty()) forward_sum(index, task.average);
  if (task.keeps_sum) task.average = {};
  if (task.measures()) {
    squares_.add(task.squares);
    averages_[index] = std::exchange(task.average, {});
  }
  if (task.kind != ChunkTask::Kind::kMeasure && task.kind != ChunkTask::Kind::kUpdateEma)
    is_open(spec_) ? fetches_.on_change(index, task.values) : send_result(task);
  contents_.values[index] = std::move(task.values);
  finish_one();
}

void SyncStore::send_result(const ChunkTask& task) {
  // Workers that have come from another run may have had other weights under the old names.
  publish(context_, task, first_round_ == 0 || task.values.base > version_at(first_round_));
  if (!savepoints_.empty()) published_.insert_or_assign(task.layout().index_in_shard, task);
}

void SyncStore::on_norm(const msg::Norm& norm) {
  if (norm.round < round_) return;
  expect(norm.round == round_ && phase_ == Phase::kAwaitingNorm && norm.value >= 0,
         "a norm is out of turn");
  // The formula of torch.nn.utils.clip_grad_norm_.
  outcome_.grad_norm = norm.value;
  outcome_.clip_factor =
      static_cast<float>(std::min(1.0, plan_->decision.max_norm / (norm.value + 1e-6)));
  last_step_was_clipped_ = outcome_.clip_factor < 1;
  phase_ = Phase::kApplying;
  unfinished_ = row_update_ ? 2 : 1;
  if (row_update_) apply_rows();
  for (uint32_t index = 0; index < averages_.size(); ++index) {
    if (guesses_no_clip_ && !last_step_was_clipped_) averages_[index] = {};
    if (averages_[index].empty()) continue;
    if (base_) contents_.values[index] = base_->values[index];
    ++unfinished_;
    context_.run(make_task(ChunkTask::Kind::kStep, index));
  }
  finish_one();
}

void SyncStore::finish_one() {
  if (--unfinished_ > 0) return;
  if (phase_ != Phase::kMeasuring) return finish_round();
  phase_ = Phase::kAwaitingNorm;
  context_.out.send(context_.coordinator,
                    msg::PartialNorm{.round = round_, .digits = squares_.digits()});
}

void SyncStore::finish_round() {
  const Operation operation = outcome_.operation;
  created_ = created_ || (operation == Operation::SetState &&
                          plan_->decision.array + size_t{1} == kStateArrays);
  if (makes_version(operation)) ++version_;
  if (forwards()) forward_round(plan_->decision);
  followed_.reset();
  end_plan();
  last_outcome_ = outcome_;
  folder_.clear();
  staging_.clear();
  staged_rows_.clear();
  ++round_;
  if (!savepoints_.empty())
    add_savepoint(std::make_shared<const PublishedTasks>(std::exchange(published_, {})));
  awaits_backups_ = true;
  forwards() ? context_.backups.await([this] { answer_round(); }) : answer_round();
  on_version_();
}

void SyncStore::answer_round() {
  awaits_backups_ = false;
  // An elastic job's workers hear of a step only when they ask for its weights.
  if (!is_open(spec_) || last_outcome_.operation != Operation::Step) {
    std::vector<uint32_t> seats;
    for (const auto& [seat, peer] : context_.workers.by_seat()) seats.push_back(seat);
    rows_.catch_up(seats, last_outcome_);
  }
  fetches_.serve(round_, contents_, last_outcome_);
}

}  // namespace shardstep
