#include "server/coordinator/saver.h"

#include <algorithm>

#include <fmt/format.h>

#include "common/base/arithmetic.h"
#include "server/protocol/checkpoint_ref.h"

namespace shardstep {

Saver::Saver(Crew& crew, const Heritage& heritage)
    : crew_(crew),
      job_id_(heritage.job_id),
      runs_(heritage.runs + 1),
      retained_(heritage.checkpoints),
      name_{.serial = heritage.last_serial} {}

void Saver::start(uint64_t version, const Progress& progress, const StateIndex& index) {
  name_ = {name_.serial + 1, progress.steps, crew_.shard_count()};
  stage_ = Stage::kWriting;
  error_.clear();
  began_ = crew_.out.now();

  msg::Save save;
  save.version = version;
  save.name = new_ref(name_);
  save.job_id = job_id_;
  save.checkpoint_id = mix_bits(static_cast<uint64_t>(crew_.out.epoch())) + name_.serial;
  save.runs = runs_;
  save.time_ms = crew_.out.host().wall_clock();
  save.progress = std::make_unique<Progress>(progress);
  if (crew_.spec.mode == Mode::Async) save.index = std::make_unique<StateIndex>(index);
  for (uint32_t shard = 0; shard < crew_.shard_count(); ++shard) {
    crew_.tell(crew_.shards, shard, save);
    awaited_.insert(shard);
    save.progress->states.clear();
  }
}

std::vector<CheckpointName> Saver::retained_with_new() const {
  std::vector<CheckpointName> names = {name_};
  for (const CheckpointName& older : retained_) {
    if (names.size() < crew_.spec.checkpoint_keep && older.step != names.back().step) {
      names.push_back(older);
    }
  }
  return names;
}

// After a failure this only clears away the parts that were written, to give their room back.
void Saver::mark(Stage stage, uint32_t shards) {
  stage_ = stage;
  msg::Mark request;
  if (error_.empty()) request.name = new_ref(name_);
  // Shard 0 prunes with the others, so that its failure to mark has removed nothing.
  request.newest = stage == Stage::kMarking ? 0 : name_.serial;
  for (const CheckpointName& name : retained_) request.keep.push_back(ref_of(name));
  for (uint32_t shard = 0; shard < shards; ++shard) {
    crew_.tell(crew_.shards, shard, request);
    awaited_.insert(shard);
  }
}

std::optional<std::string> Saver::on_saved(uint32_t shard, const msg::Saved& answer) {
  expect(awaited_.erase(shard) == 1, "a save ended out of turn");
  if (!answer.error.empty()) {
    const std::string what = fmt::format("on {}: {}", crew_.server(shard), printable(answer.error));
    if (stage_ == Stage::kPruning) {
      crew_.alert("old checkpoints could not be tidied " + what);
    } else if (error_.empty()) {
      error_ = fmt::format("the checkpoint of step {} failed {}", name_.step, what);
    }
  }
  if (!awaited_.empty()) return std::nullopt;

  if (stage_ == Stage::kWriting && error_.empty()) {
    mark(Stage::kMarking, 1);
  } else if (stage_ != Stage::kPruning) {
    if (error_.empty()) retained_ = retained_with_new();
    mark(Stage::kPruning, crew_.shard_count());
  } else {
    stage_ = Stage::kIdle;
    if (error_.empty()) {
      crew_.chronicle.on_checkpoint(
          {name_.step, crew_.out.host().wall_clock(), seconds(crew_.out.now() - began_)},
          crew_.out.now());
      crew_.out.note(fmt::format("checkpoint of step {} is durable, after {:.3f} s", name_.step,
                                 seconds(crew_.out.now() - began_)));
    }
    return error_;
  }
  return std::nullopt;
}

std::string Saver::waiting_for() const {
  if (awaited_.empty()) return {};
  return fmt::format("{} is still writing the checkpoint of step {}",
                     crew_.server(*awaited_.begin()), name_.step);
}

}  // namespace shardstep
