#include "server/store/async_store.h"

#include <algorithm>

#include "server/protocol/decision.h"
#include "server/protocol/message_checks.h"

namespace shardstep {

AsyncStore::AsyncStore(const ShardContext& context, RowStore& rows, ShardContents contents)
    : context_(context),
      rows_(rows),
      contents_(std::move(contents)),
      queues_(contents_.values.size()) {
  for (size_t index = 0; index < queues_.size(); ++index) {
    expect(!contents_.values[index].weights.empty(), "a job began without its initial weights");
    for (const Segment& segment : context.layout.chunk(index).segments) {
      queues_[index].index.steps.push_back(contents_.index.steps[segment.tensor]);
      queues_[index].index.arrays.push_back(contents_.index.arrays[segment.tensor]);
    }
  }
}

std::shared_ptr<AsyncStore::Pusher> AsyncStore::find_pusher(uint32_t seat, uint64_t identity) {
  std::shared_ptr<Pusher>& pusher = pushers_[identity];
  if (pusher && seat <= pusher->seat) return seat == pusher->seat ? pusher : nullptr;
  if (!pusher) {
    pusher = std::make_shared<Pusher>();
    for (const ChunkQueue& queue : queues_) pusher->read.push_back(queue.updates);
    pusher->rows_read = row_updates_;
  }
  pusher->seat = seat;
  pusher->gone_since.reset();
  pusher->has_read.assign(queues_.size(), false);
  pusher->answered.assign(queues_.size(), false);
  pusher->owed_done = false;
  return pusher;
}

// The coordinator lets a worker send a push again only within the timeout.
void AsyncStore::on_worker_gone(uint32_t seat) {
  const Time now = context_.out.now();
  std::erase_if(pushers_, [&](const auto& entry) {
    std::optional<Time>& since = entry.second->gone_since;
    if (entry.second->seat == seat) since = now;
    return since && now - *since > 4 * timeout_of(context_.spec);
  });
}

void AsyncStore::on_worker_message(uint32_t seat, uint64_t identity, Message& message) {
  const auto pusher = find_pusher(seat, identity);
  if (!pusher) return;
  const auto is_latest = [&](uint64_t round) {
    return pusher->plan && pusher->plan->decision.round == round;
  };
  if (const auto* apply = message.as<msg::Apply>()) {
    expect(apply->commit != nullptr, "a push has no commit");
    on_commit(*pusher, *apply->commit);
  } else if (const auto* push = message.as<msg::Push>()) {
    const uint32_t index = checked_chunk(context_.layout, *push, message.payload()).index_in_shard;
    if (!is_latest(push->round) || !pusher->awaited[index]) return;
    pusher->awaited[index] = false;
    queues_[index].arrivals.push_back({pusher, pusher->plan, message.payload()});
    if (queues_[index].arrivals.size() == 1) start(index);
  } else if (const auto* rows = message.as<msg::PushRows>()) {
    if (is_latest(rows->round)) on_rows(pusher, *rows, message.payload());
  } else {
    const auto* fetch = message.as<msg::Fetch>();
    expect(fetch != nullptr, "a worker sent a message that is not for a shard");
    if (fetch->array >= 0) return send_state(context_, rows_, contents_, seat, *fetch);
    msg::Done done;
    done.round = fetch->round;
    send_news(*pusher, done, true);
  }
}

void AsyncStore::on_commit(Pusher& pusher, const msg::Commit& commit) {
  if (pusher.plan && commit.round < pusher.plan->decision.round) return;
  if (!pusher.plan || commit.round > pusher.plan->decision.round) {
    const ShardLayout& layout = context_.layout;
    expect(commit.operation == Operation::Step, "a commit is out of turn");
    check_commit(context_.spec, *layout.placement, commit);
    msg::Decision decision = decide(context_.spec, *layout.placement, {&commit, 1});
    msg::Contribution& own = decision.contributions.front();
    own = narrow_to_shard(own, *layout.placement, layout.shard);
    pusher.plan = std::make_shared<RoundPlan>(
        RoundPlan{layout.placement, layout.pool, std::move(decision), layout.outbound});
    const auto& revisions = pusher.plan->decision.contributions.front().revisions;
    pusher.awaited.assign(revisions.begin(), revisions.end());
    pusher.answered.assign(queues_.size(), false);
    pusher.awaited_rows.reset();
    if (rows_.any() && pusher.plan->decision.skip.empty()) pusher.awaited_rows.emplace();
    pusher.unfinished = std::count(pusher.awaited.begin(), pusher.awaited.end(), true) +
                        (pusher.awaited_rows ? 1 : 0);
    pusher.staleness = 0;
    pusher.owed_done = true;
  } else if (pusher.done_seat != pusher.seat) {
    pusher.owed_done = true;
  }
  answer_if_finished(pusher);
}

void AsyncStore::on_rows(const std::shared_ptr<Pusher>& pusher, const msg::PushRows& push,
                         const Bytes& payload) {
  std::optional<RowStaging>& staged = pusher->awaited_rows;
  if (!staged) return;
  staged->add(context_.layout, push, payload);
  if (!staged->has_all_of(push.attempt)) return;
  const uint64_t staleness = row_updates_++ - pusher->rows_read;
  pusher->staleness = std::max(pusher->staleness, staleness);
  auto plan = std::make_shared<RoundPlan>(*pusher->plan);
  if (context_.spec.scale_by_staleness) {
    for (Hyperparameters& group : plan->decision.groups)
      group.lr /= static_cast<double>(1 + staleness);
  }
  const auto update =
      std::make_shared<RowUpdate>(RowUpdate{plan, {staged->take()}, contents_.index});
  staged.reset();
  for (size_t tensor = 0; tensor < context_.spec.tensors.size(); ++tensor) {
    const Hyperparameters* settings = settings_for(plan->decision, tensor);
    if (settings == nullptr || !has_rows(context_.spec.tensors[tensor])) continue;
    ++contents_.index.steps[tensor];
    contents_.index.arrays[tensor] |=
        state_arrays_used(optimizer_of(context_.spec, tensor), *settings);
  }
  rows_.apply(update, 1, [this, pusher, plan = pusher->plan] { finish_one(*pusher, plan); });
}

void AsyncStore::start(uint32_t index) {
  ChunkQueue& queue = queues_[index];
  Arrival& arrival = queue.arrivals.front();
  const Chunk& chunk = context_.layout.chunk(index);
  ChunkTask task{.kind = chunk.is_buffer ? ChunkTask::Kind::kAdopt : ChunkTask::Kind::kStep,
                 .chunk = context_.layout.chunk_ids()[index],
                 .plan = arrival.plan,
                 .inputs = {std::exchange(arrival.payload, {})},
                 .values = contents_.values[index]};
  const uint64_t staleness = chunk.is_buffer ? 0 : queue.updates - arrival.from->read[index];
  arrival.from->staleness = std::max(arrival.from->staleness, staleness);
  for (size_t i = 0; i < chunk.segments.size() && !chunk.is_buffer; ++i) {
    auto& rule = task.rules.emplace_back();
    const Hyperparameters* given = settings_for(arrival.plan->decision, chunk.segments[i].tensor);
    if (given == nullptr) continue;
    Hyperparameters settings = *given;
    if (context_.spec.scale_by_staleness) settings.lr /= static_cast<double>(1 + staleness);
    rule =
        make_rule(context_.spec.optimizer, settings, ++queue.index.steps[i], queue.index.arrays[i]);
    queue.index.arrays[i] |= rule->arrays;
  }
  context_.run(std::move(task));
}

void AsyncStore::on_task_done(ChunkTask task) {
  task.check(context_.spec);
  const Chunk& chunk = task.layout();
  const uint32_t index = chunk.index_in_shard;
  ChunkQueue& queue = queues_[index];
  const Arrival arrival = std::move(queue.arrivals.front());
  queue.arrivals.pop_front();
  contents_.values[index] = std::move(task.values);
  ++queue.updates;
  for (size_t i = 0; i < chunk.segments.size(); ++i) {
    uint64_t& steps = contents_.index.steps[chunk.segments[i].tensor];
    steps = std::max(steps, queue.index.steps[i]);
    contents_.index.arrays[chunk.segments[i].tensor] |= queue.index.arrays[i];
  }
  if (!queue.arrivals.empty()) start(index);

  Pusher& pusher = *arrival.from;
  if (arrival.plan == pusher.plan && pusher.owed_done && !chunk.is_buffer &&
      answers_with_weights()) {
    send_chunk(pusher, index, arrival.plan->decision.round);
    pusher.answered[index] = true;
  }
  finish_one(pusher, arrival.plan);
}

void AsyncStore::finish_one(Pusher& pusher, const std::shared_ptr<const RoundPlan>& plan) {
  if (plan != pusher.plan) return;  // The worker has given that push up.
  --pusher.unfinished;
  answer_if_finished(pusher);
}

void AsyncStore::answer_if_finished(Pusher& pusher) {
  if (pusher.unfinished > 0 || !std::exchange(pusher.owed_done, false)) return;
  pusher.done_seat = pusher.seat;
  msg::Done done;
  done.round = pusher.plan->decision.round;
  done.skipped = pusher.plan->decision.skip;
  done.staleness = static_cast<uint32_t>(std::min<uint64_t>(pusher.staleness, UINT32_MAX));
  answers_with_weights() ? send_news(pusher, done, false) : context_.tell(pusher.seat, done);
}

void AsyncStore::send_chunk(Pusher& pusher, uint32_t index, uint64_t round) {
  pusher.read[index] = queues_[index].updates;
  pusher.has_read[index] = true;
  msg::Data data{.round = round, .chunk = context_.layout.chunk_ids()[index]};
  Bytes weights = weights_to_send(context_.layout, contents_.values[index], false, data);
  context_.tell(pusher.seat, std::move(data), std::move(weights));
}

// A worker goes on with its own buffers, unless it asks for everything.
void AsyncStore::send_news(Pusher& pusher, const msg::Done& done, bool is_fetch) {
  for (uint32_t index = 0; index < queues_.size(); ++index) {
    const bool is_news = !pusher.has_read[index] || pusher.read[index] != queues_[index].updates;
    if (is_news &&
        (is_fetch || (!pusher.answered[index] && !context_.layout.chunk(index).is_buffer))) {
      send_chunk(pusher, index, done.round);
    }
  }
  pusher.rows_read = row_updates_;
  rows_.catch_up({pusher.seat}, done);
}

}  // namespace shardstep
