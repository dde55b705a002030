#include "server/shard/sync_store.h"

#include <algorithm>

#include <fmt/format.h>

#include "server/protocol/decision.h"
#include "server/protocol/message_checks.h"

namespace shardstep {
namespace {

uint64_t copies_held(const JobSpec& spec, const TensorSpec& tensor) {
  if (steps_on_workers(spec)) return 3;  // Two versions, and the snapshot that is arriving.
  if (tensor.kind != TensorKind::Parameter) return 2;
  const bool is_adam =
      spec.optimizer == OptimizerKind::Adam || spec.optimizer == OptimizerKind::AdamW;
  const uint64_t usual_state_arrays = is_adam ? 2 : 1;
  return 2 * (1 + usual_state_arrays) + spec.world_size + (spec.bf16_weights ? 1 : 0);
}

}  // namespace

SyncStore::SyncStore(const ShardContext& context, RowStore& rows, std::function<void()> on_version)
    : context_(context),
      spec_(context.spec),
      rows_(rows),
      on_version_(std::move(on_version)),
      contents_(context.layout.chunk_ids().size(), spec_.tensors.size()),
      fetches_(context, rows),
      staging_(contents_.values.size(), spec_.world_size),
      averages_(contents_.values.size()) {}

uint64_t SyncStore::bytes_needed(const JobSpec& spec, const Placement& placement, uint32_t shard) {
  uint64_t bytes =
      PushStaging::bookkeeping_bytes(placement.of_shard(shard).size(), spec.world_size);
  for (const uint32_t id : placement.of_shard(shard)) {
    const Chunk& chunk = placement.chunks()[id];
    bytes += chunk.bytes * copies_held(spec, spec.tensors[chunk.segments[0].tensor]);
  }
  return bytes;
}

uint64_t SyncStore::mean_bytes_needed(const JobSpec& spec) {
  uint64_t bytes = 0;
  for (const TensorSpec& tensor : spec.tensors) {
    if (tensor.kind == TensorKind::Local || has_rows(tensor)) continue;
    bytes += element_count(tensor) * dtype_size(wire_dtype(tensor)) * copies_held(spec, tensor);
  }
  return bytes / spec.addresses.size();
}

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
  msg::Done done;
  done.round = round_;
  for (const uint32_t seat : seats) context_.tell(seat, done);
  on_version_();
}

const ShardContents* SyncStore::contents(uint64_t version) const {
  if (restore_point_ && restore_point_->first == version) return &restore_point_->second;
  const bool changing = plan_ && makes_version(plan_->decision.operation);
  return version == version_ && !changing ? &contents_ : nullptr;
}

std::string SyncStore::waiting_for() const {
  if (!plan_) return {};
  if (const auto slot = staging_.late_slot()) {
    return fmt::format("the gradient of {} {} is still on its way",
                       is_open(spec_) ? "slot" : "rank", *slot);
  }
  return phase_ == Phase::kAwaitingNorm ? "" : "the step is being applied";
}

// ---- From workers ----

void SyncStore::on_worker_message(uint32_t seat, uint64_t /*identity*/, Message& message) {
  if (const auto* push = message.as<msg::Push>()) {
    const uint32_t index = checked_chunk(context_.layout, *push, message.payload()).index_in_shard;
    const auto slot = slot_for(seat, push->slot, push->round);
    if (slot && staging_.add(index, *slot, *push, message.payload())) start_chunk(index);
  } else if (const auto* rows = message.as<msg::PushRows>()) {
    if (const auto slot = slot_for(seat, rows->slot, rows->round)) {
      staged_rows_[*slot].add(context_.layout, *rows, message.payload());
      start_rows();
    }
  } else if (const auto* flush = message.as<msg::Flush>()) {
    msg::Done done;
    done.round = flush->round;
    context_.tell(seat, std::move(done));
  } else {
    const auto* fetch = message.as<msg::Fetch>();
    expect(fetch != nullptr, "a worker sent a message that is not for a shard");
    fetches_.add(seat, *fetch);
    if (!plan_) fetches_.serve(round_, contents_, outcome_);
  }
}

std::optional<uint32_t> SyncStore::slot_for(uint32_t seat, uint32_t slot, uint64_t round) const {
  expect(round <= round_, "a push is for a round that has not begun");
  expect(is_open(spec_) || is_host_seat(spec_, seat) ? slot < spec_.world_size : slot == seat,
         "a push is for the wrong slot");
  // A superseded push, or one for a skipped step, may arrive after its round is over.
  return round == round_ ? std::optional(slot) : std::nullopt;
}

// ---- A round ----

void SyncStore::check(const msg::Decision& decision) const {
  expect(decision.round == round_ && phase_ == Phase::kCollecting, "a decision is out of turn");
  expect(decision.operation < Operation::Close, "a decision has an unknown operation");
  expect(decision.operation == Operation::Join || !decision.contributions.empty(),
         "a decision has no slot");
  int64_t previous_slot = -1;
  for (const msg::Contribution& contribution : decision.contributions) {
    expect(contribution.slot > previous_slot && contribution.slot < spec_.world_size &&
               contribution.revisions.size() == context_.layout.chunk_ids().size() &&
               contribution.present.size() == spec_.tensors.size(),
           "a decision does not fit the job");
    previous_slot = contribution.slot;
  }
  if (decision.operation == Operation::Step) {
    check_groups(spec_, decision.group_of, decision.groups);
  } else if (decision.operation == Operation::SetState) {
    check_state(spec_, decision.array, decision.index.get());
  }
}

void SyncStore::on_decision(msg::Decision decision) {
  if (decision.round < round_) return;
  check(decision);
  outcome_ = {};
  outcome_.round = round_;
  outcome_.operation = decision.operation;
  outcome_.skipped = decision.skip;
  outcome_.resized_buffers = std::exchange(decision.resized_buffers, {});
  outcome_.wants_snapshot = decision.wants_snapshot;
  if (decision.keep) {
    restore_point_.emplace(version_, contents_);
    rows_.keep_version();
  }
  plan_ = std::make_shared<RoundPlan>(RoundPlan{context_.layout.placement, context_.layout.pool,
                                                std::move(decision), context_.layout.outbound});
  awaits_rows_ = rows_.any() && makes_version(outcome_.operation) && outcome_.skipped.empty();
  if (awaits_rows_)
    row_update_ = std::make_shared<RowUpdate>(RowUpdate{.plan = plan_, .index = contents_.index});
  advance_state(plan_->decision);
  phase_ = clipping() ? Phase::kMeasuring : Phase::kApplying;
  squares_ = {};
  // One more, so that the round cannot end before all have been started.
  unfinished_ = contents_.values.size() + (awaits_rows_ ? 1 : 0) + 1;
  for (const uint32_t index : staging_.decide(plan_->decision)) start_chunk(index);
  start_rows();
  finish_one();
}

bool SyncStore::clipping() const {
  const msg::Decision& decision = plan_->decision;
  return decision.operation == Operation::Step && decision.skip.empty() && decision.max_norm >= 0;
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
      index.arrays[tensor] = decision.index->arrays[tensor];
    }
  }
  count_updates(spec_, decision, index);
}

ChunkTask SyncStore::make_task(ChunkTask::Kind kind, uint32_t index) {
  expect(kind == ChunkTask::Kind::kAdopt || !contents_.values[index].weights.empty(),
         "a step came before the initial weights");
  ChunkTask task{.kind = kind,
                 .chunk = context_.layout.chunk_ids()[index],
                 .plan = plan_,
                 .values = std::exchange(contents_.values[index], {}),
                 .average = std::exchange(averages_[index], {}),
                 .clip_factor = outcome_.clip_factor};
  if (kind != ChunkTask::Kind::kStep) return task;
  for (const Segment& segment : task.layout().segments)
    task.rules.push_back(rules_[segment.tensor]);
  return task;
}

void SyncStore::start_chunk(uint32_t index) {
  using Kind = ChunkTask::Kind;
  const msg::Decision& decision = plan_->decision;
  std::vector<Bytes> inputs = staging_.take(index, decision);
  if (std::all_of(inputs.begin(), inputs.end(), [](const Bytes& input) { return input.empty(); })) {
    if (decision.operation == Operation::SetState)
      contents_.values[index].state.at(decision.array) = {};
    return finish_one();
  }
  Kind kind = Kind::kAdopt;
  if (!context_.layout.chunk(index).is_buffer) {
    if (decision.operation == Operation::Average) kind = Kind::kAverage;
    if (decision.operation == Operation::Step) kind = clipping() ? Kind::kMeasure : Kind::kStep;
  }
  expect(kind != Kind::kAdopt || !inputs.front().empty(), "values came from the wrong slot");
  ChunkTask task = make_task(kind, index);
  task.inputs = std::move(inputs);
  context_.run(std::move(task));
}

void SyncStore::start_rows() {
  if (!awaits_rows_) return;
  const auto& contributions = plan_->decision.contributions;
  for (const msg::Contribution& slot : contributions) {
    if (!staged_rows_[slot.slot].has_all_of(slot.attempt)) return;
  }
  awaits_rows_ = false;
  for (const msg::Contribution& slot : contributions) {
    row_update_->inputs.push_back(staged_rows_[slot.slot].take());
  }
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
  task.check(spec_);
  const uint32_t index = task.layout().index_in_shard;
  if (task.kind == ChunkTask::Kind::kMeasure) {
    squares_.add(task.squares);
    averages_[index] = std::move(task.average);
  } else if (is_open(spec_)) {
    fetches_.set_changed(index, round_ + 1);
  } else {
    publish(task);
  }
  contents_.values[index] = std::move(task.values);
  finish_one();
}

void SyncStore::publish(const ChunkTask& task) {
  const msg::Decision& decision = plan_->decision;
  const msg::Data data{.round = round_, .chunk = task.chunk, .unchanged = task.unchanged};
  if (task.kind == ChunkTask::Kind::kAverage) {
    for (const msg::Contribution& contribution : decision.contributions) {
      context_.tell(contribution.slot, data, task.average);
    }
  } else if (decision.operation != Operation::SetState) {
    if (const auto host = task.layout().host_seat)
      return context_.tell(*host, data, task.values.weights);
    for (uint32_t slot = 0; slot < spec_.world_size; ++slot) {
      const bool has_it = task.kind == ChunkTask::Kind::kAdopt && !task.narrows &&
                          slot == decision.contributions.front().slot;
      if (!has_it)
        context_.tell(slot, data, task.narrows ? task.values.narrow : task.values.weights);
    }
  }
}

void SyncStore::on_norm(const msg::Norm& norm) {
  if (norm.round < round_) return;
  expect(norm.round == round_ && phase_ == Phase::kAwaitingNorm && norm.value >= 0,
         "a norm is out of turn");
  // The formula of torch.nn.utils.clip_grad_norm_.
  outcome_.grad_norm = norm.value;
  outcome_.clip_factor =
      static_cast<float>(std::min(1.0, plan_->decision.max_norm / (norm.value + 1e-6)));
  phase_ = Phase::kApplying;
  unfinished_ = row_update_ ? 2 : 1;
  if (row_update_) apply_rows();
  for (uint32_t index = 0; index < averages_.size(); ++index) {
    if (averages_[index].empty()) continue;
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
  phase_ = Phase::kCollecting;
  plan_.reset();
  row_update_.reset();
  staging_.clear();
  staged_rows_.clear();
  ++round_;
  // An elastic job's workers hear of a step only when they ask for its weights.
  if (!is_open(spec_) || operation != Operation::Step) {
    std::vector<uint32_t> seats;
    for (const auto& [seat, peer] : context_.workers.by_seat()) seats.push_back(seat);
    rows_.catch_up(seats, outcome_);
  }
  fetches_.serve(round_, contents_, outcome_);
  on_version_();
}

}  // namespace shardstep
