#include "server/shard_store.h"

#include <algorithm>

#include <fmt/format.h>

#include "common/text.h"
#include "server/decision.h"

namespace shardstep {

ShardStore::ShardStore(Share share, Listener& listener)
    : share_(std::move(share)),
      spec_(*share_.spec),
      listener_(listener),
      contents_(share_.chunk_ids().size(), spec_.tensors.size()),
      averages_(share_.chunk_ids().size()),
      staging_(share_.chunk_ids().size(), spec_.world_size) {}

const Contents* ShardStore::contents(uint64_t version) const {
  if (restore_point_ && restore_point_->first == version) return &restore_point_->second;
  const bool changing = plan_ && makes_version(plan_->decision.operation);
  return version == version_ && !changing ? &contents_ : nullptr;
}

uint64_t ShardStore::bytes_needed(const JobSpec& spec, const Placement& placement, uint32_t shard) {
  const bool is_adam =
      spec.optimizer == OptimizerKind::Adam || spec.optimizer == OptimizerKind::AdamW;
  const uint64_t usual_state_arrays = is_adam ? 2 : 1;
  uint64_t bytes = Staging::bookkeeping_bytes(placement.of_shard(shard).size(), spec.world_size);
  for (const uint32_t id : placement.of_shard(shard)) {
    const Chunk& chunk = placement.chunks()[id];
    const bool trained = spec.tensors[chunk.segments[0].tensor].kind == TensorKind::Parameter;
    bytes += chunk.bytes * (2 + (trained ? 2 * usual_state_arrays + spec.world_size : 0));
  }
  return bytes;
}

void ShardStore::on_push(uint32_t slot, const msg::Push& push, Bytes payload) {
  expect(push.chunk < share_.placement->chunks().size(),
         "a push names a chunk that does not exist");
  const Chunk& chunk = share_.placement->chunks()[push.chunk];
  expect(chunk.shard == share_.shard, "a push went to the wrong shard");
  expect(payload.size() == chunk.bytes, "a push has the wrong size");
  expect(push.round <= round_, "a push is for a round that has not begun");
  // A superseded push, or one for a skipped step, may arrive after its round is over.
  if (push.round < round_) return;
  if (staging_.add(chunk.index_in_shard, slot, push, std::move(payload))) {
    start_chunk(chunk.index_in_shard);
    advance();
  }
}

void ShardStore::check(const msg::Decision& decision) const {
  expect(decision.round == round_ && phase_ == Phase::kCollecting, "a decision is out of turn");
  expect(decision.operation < Operation::Close, "a decision has an unknown operation");
  int64_t previous_slot = -1;
  for (const msg::Contribution& contribution : decision.contributions) {
    expect(contribution.slot > previous_slot && contribution.slot < spec_.world_size &&
               contribution.revisions.size() == share_.chunk_ids().size() &&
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

void ShardStore::on_decision(msg::Decision decision) {
  if (decision.round < round_) return;
  check(decision);
  outcome_ = {};
  outcome_.round = round_;
  outcome_.operation = decision.operation;
  outcome_.skipped = decision.skip;
  if (decision.keep) restore_point_.emplace(version_, contents_);
  advance_state(decision);
  plan_ =
      std::make_shared<RoundPlan>(RoundPlan{share_.placement, share_.pool, std::move(decision)});
  phase_ = clipping() ? Phase::kMeasuring : Phase::kApplying;
  squares_ = {};
  unfinished_ = share_.chunk_ids().size();
  for (const uint32_t index : staging_.decide(plan_->decision)) start_chunk(index);
  advance();
}

bool ShardStore::clipping() const {
  const msg::Decision& decision = plan_->decision;
  return decision.operation == Operation::Step && decision.skip.empty() && decision.max_norm >= 0;
}

void ShardStore::advance_state(const msg::Decision& decision) {
  rules_.assign(spec_.tensors.size(), std::nullopt);
  StateIndex& index = contents_.index;
  if (decision.operation == Operation::SetState) index = *decision.index;
  if (decision.operation != Operation::Step || !decision.skip.empty()) return;
  for (size_t tensor = 0; tensor < rules_.size(); ++tensor) {
    const bool has_gradient =
        std::any_of(decision.contributions.begin(), decision.contributions.end(),
                    [&](const msg::Contribution& slot) { return slot.present[tensor] != 0; });
    if (!has_gradient || decision.group_of[tensor] < 0) continue;
    const UpdateRule rule = make_rule(spec_.optimizer, decision.groups[decision.group_of[tensor]],
                                      ++index.steps[tensor], index.arrays[tensor]);
    index.arrays[tensor] |= rule.arrays;
    rules_[tensor] = rule;
  }
}

ChunkTask ShardStore::make_task(ChunkTask::Kind kind, uint32_t index) {
  expect(kind == ChunkTask::Kind::kAdopt || !contents_.values[index].weights.empty(),
         "a step came before the initial weights");
  ChunkTask task{.kind = kind,
                 .chunk = share_.chunk_ids()[index],
                 .plan = plan_,
                 .values = std::exchange(contents_.values[index], {}),
                 .average = std::exchange(averages_[index], {}),
                 .clip_factor = outcome_.clip_factor};
  if (kind != ChunkTask::Kind::kStep) return task;
  for (const Segment& segment : task.layout().segments)
    task.rules.push_back(rules_[segment.tensor]);
  return task;
}

void ShardStore::start_chunk(uint32_t index) {
  using Kind = ChunkTask::Kind;
  const msg::Decision& decision = plan_->decision;
  std::vector<Bytes> inputs = staging_.take(index, decision);
  if (std::all_of(inputs.begin(), inputs.end(), [](const Bytes& input) { return input.empty(); })) {
    if (decision.operation == Operation::SetState)
      contents_.values[index].state.at(decision.array) = {};
    --unfinished_;
    return;
  }
  Kind kind = Kind::kAdopt;
  if (!share_.chunk(index).is_buffer) {
    if (decision.operation == Operation::Average) kind = Kind::kAverage;
    if (decision.operation == Operation::Step) kind = clipping() ? Kind::kMeasure : Kind::kStep;
  }
  expect(kind != Kind::kAdopt || !inputs.front().empty(), "values came from the wrong slot");
  ChunkTask task = make_task(kind, index);
  task.inputs = std::move(inputs);
  listener_.run(std::move(task));
}

void ShardStore::on_task_done(ChunkTask task) {
  if (task.out_of_memory) throw UnavailableError("it ran out of memory.");
  if (task.non_finite) {
    throw DataError(fmt::format(
        "the summed gradient of {} is not finite, though no worker reported that its own was not. "
        "It was not applied.",
        quote(spec_.tensors[*task.non_finite].name)));
  }
  const uint32_t index = task.layout().index_in_shard;
  if (task.kind == ChunkTask::Kind::kMeasure) {
    squares_.add(task.squares);
    averages_[index] = std::move(task.average);
  } else {
    publish(task);
  }
  contents_.values[index] = std::move(task.values);
  --unfinished_;
  advance();
}

void ShardStore::publish(const ChunkTask& task) {
  const msg::Decision& decision = plan_->decision;
  const msg::Data data{.round = round_, .chunk = task.chunk, .unchanged = task.unchanged};
  if (task.kind == ChunkTask::Kind::kAverage) {
    for (const msg::Contribution& contribution : decision.contributions) {
      listener_.send_to_slot(contribution.slot, data, task.average);
    }
  } else if (decision.operation != Operation::SetState) {
    for (uint32_t slot = 0; slot < spec_.world_size; ++slot) {
      const bool has_it =
          task.kind == ChunkTask::Kind::kAdopt && slot == decision.contributions.front().slot;
      if (!has_it) listener_.send_to_slot(slot, data, task.values.weights);
    }
  }
}

void ShardStore::on_norm(const msg::Norm& norm) {
  if (norm.round < round_) return;
  expect(norm.round == round_ && phase_ == Phase::kAwaitingNorm && norm.value >= 0,
         "a norm is out of turn");
  // The formula of torch.nn.utils.clip_grad_norm_.
  outcome_.grad_norm = norm.value;
  outcome_.clip_factor =
      static_cast<float>(std::min(1.0, plan_->decision.max_norm / (norm.value + 1e-6)));
  phase_ = Phase::kApplying;
  for (uint32_t index = 0; index < averages_.size(); ++index) {
    if (averages_[index].empty()) continue;
    ++unfinished_;
    listener_.run(make_task(ChunkTask::Kind::kStep, index));
  }
  advance();
}

void ShardStore::advance() {
  if (unfinished_ > 0) return;
  if (phase_ == Phase::kMeasuring) {
    phase_ = Phase::kAwaitingNorm;
    listener_.report({.round = round_, .digits = squares_.digits()});
    return;
  }
  phase_ = Phase::kCollecting;
  if (makes_version(plan_->decision.operation)) ++version_;
  plan_.reset();
  staging_.clear();
  ++round_;
  listener_.finish(outcome_);
}

msg::Done ShardStore::fetch(uint32_t slot, const msg::Fetch& request) {
  expect(phase_ == Phase::kCollecting, "a fetch came in the middle of a round");
  expect(request.array < static_cast<int>(kStateArrays), "a fetch names an unknown state array");
  for (size_t index = 0; index < contents_.values.size(); ++index) {
    const ChunkValues& values = contents_.values[index];
    const Bytes& block = request.array < 0 ? values.weights : values.state.at(request.array);
    if (block.empty()) continue;
    msg::Data data{.round = round_, .chunk = share_.chunk_ids()[index]};
    for (const Segment& segment : share_.placement->chunks()[data.chunk].segments) {
      if (request.array >= 0 && !has_array(contents_.index.arrays[segment.tensor], request.array)) {
        data.unchanged.push_back(segment.tensor);
      }
    }
    listener_.send_to_slot(slot, data, block);
  }
  msg::Done done;
  done.round = round_;
  done.index = std::make_unique<StateIndex>(contents_.index);
  return done;
}

}  // namespace shardstep
