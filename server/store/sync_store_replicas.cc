// The part of SyncStore that feeds backups, is one, and hands over from one run to the next.

#include "server/protocol/decision.h"
#include "server/protocol/message_checks.h"
#include "server/store/publish.h"
#include "server/store/sync_store.h"

namespace shardstep {

// ---- From run to run ----

void SyncStore::begin_at(const Position& position) {
  begin_at({.position = position, .contents = contents_, .created = created_});
}

void SyncStore::begin_at(Savepoint savepoint) {
  expect(round_ == 0 && !plan_ && savepoints_.empty(), "a run has begun twice");
  contents_ = savepoint.contents;
  created_ = savepoint.created;
  first_round_ = round_ = savepoint.position.round;
  version_ = savepoint.position.version;
  last_outcome_ = savepoint.outcome;
  savepoint.rows_clock = rows_.clock();
  if (replicates_rounds(spec_)) savepoints_.push_back(std::move(savepoint));
}

void SyncStore::add_savepoint(std::shared_ptr<const PublishedTasks> published) {
  if (savepoints_.size() > 1) savepoints_.erase(savepoints_.begin());
  savepoints_.push_back(
      {.position = {.term = context_.out.map().term, .round = round_, .version = version_},
       .contents = contents_,
       .created = created_,
       .rows_clock = rows_.clock(),
       .outcome = last_outcome_,
       .published = std::move(published)});
}

void SyncStore::repeat_round(uint32_t seat, const msg::Fetch& request) {
  expect(!savepoints_.empty() && request.round + 1 == round_, "a round is repeated out of turn");
  const Savepoint& savepoint = savepoints_.back();
  if (!savepoint.published)
    throw PeerLostError(context_.out.labelled("a server no longer has the last round's answer."));
  for (const auto& [index, task] : *savepoint.published) publish(context_, task, false, seat);
  rows_.catch_up({seat}, savepoint.outcome);
}

// ---- A primary ----

void SyncStore::forward_sum(uint32_t index, const Bytes& sum) {
  if (!forwards()) return;
  forwarded_.push_back(context_.layout.chunk_ids()[index]);
  context_.backups.send(msg::Summed{.chunk = forwarded_.back()}, sum);
}

// They go unsummed, so that they leave before the rows' own step, and beside it.
void SyncStore::forward_rows() const {
  for (uint32_t i = 0; i < row_update_->inputs.size(); ++i) {
    for (const RowBlock& block : row_update_->inputs[i])
      context_.backups.send(msg::PushRows{.slot = i, .tensor = block.tensor()}, block.payload());
  }
}

void SyncStore::forward_round(msg::Decision decision) {
  decision.provisional = false;
  decision.keep = makes_version(decision.operation);
  msg::Replicate round;
  round.decision = boxed(std::move(decision));
  round.outcome = boxed(outcome_);
  round.chunks = std::exchange(forwarded_, {});
  context_.backups.send(round);
}

// ---- A backup ----

void SyncStore::follow(ReplicatedRound round) {
  expect(!plan_ && round.decision.round == round_ && !round.decision.provisional,
         "a round is replicated out of turn");
  check_decision(spec_, contents_.values.size(), round.decision);
  expect(round.outcome.operation == round.decision.operation &&
             (round.sums.empty() || round.decision.operation != Operation::Join),
         "a replicated round does not fit its decision");
  msg::Decision decision = std::move(round.decision);
  followed_ = std::move(round);
  begin_round(std::move(decision));
}

void SyncStore::start_followed_chunk(uint32_t index) {
  using Kind = ChunkTask::Kind;
  auto sum = followed_.value().sums.extract(index);
  if (!sum) return pass_over(index);
  const msg::Decision& decision = plan_->decision;
  if (context_.layout.chunk(index).is_buffer || decision.operation > Operation::Average) {
    ChunkTask task = make_task(Kind::kAdopt, index);
    task.inputs = {std::move(sum.mapped())};
    return context_.run(std::move(task));
  }
  averages_[index] = std::move(sum.mapped());
  if (decision.operation == Operation::Step) return context_.run(make_task(Kind::kStep, index));

  // The sum is all that an average is. It is only kept, for a worker that may yet ask.
  ChunkTask task = make_task(Kind::kAverage, index);
  for (const Segment& segment : task.layout().segments) {
    const auto has_it = [&](const msg::Contribution& each) {
      return each.present[segment.tensor] != 0;
    };
    if (std::ranges::none_of(decision.contributions, has_it))
      task.unchanged.push_back(segment.tensor);
  }
  send_result(task);
  finish_one();
}

}  // namespace shardstep
