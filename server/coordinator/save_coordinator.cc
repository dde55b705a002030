#include "server/coordinator/save_coordinator.h"

#include <algorithm>

#include <fmt/format.h>

#include "common/base/arithmetic.h"
#include "common/job/run_settings.h"
#include "server/protocol/checkpoint_ref.h"

namespace shardstep {

SaveCoordinator::SaveCoordinator(CoordinatorContext& context, const RestoredJob& restored)
    : context_(context),
      job_id_(restored.job_id),
      runs_(restored.runs + 1),
      retained_(restored.checkpoints),
      name_{.serial = restored.last_serial} {}

void SaveCoordinator::start(uint64_t version, const Progress& progress, const StateIndex& index,
                            bool seeds) {
  name_ = {name_.serial + 1, progress.steps, context_.shard_count()};
  stage_ = Stage::kWriting;
  error_.clear();
  began_ = context_.out.now();

  msg::Save save;
  save.version = version;
  save.name = new_ref(name_);
  save.job_id = job_id_;
  save.checkpoint_id = mix_bits(static_cast<uint64_t>(context_.out.epoch())) + name_.serial;
  save.runs = runs_;
  save.time_ms = context_.out.server().wall_clock();
  save.progress = std::make_unique<Progress>(progress);
  save.progress->settings = describe_settings(context_.spec);
  if (context_.spec.mode == Mode::Async) save.index = std::make_unique<StateIndex>(index);
  save.seeds = seeds;
  for (const CheckpointName& name : seeds ? retained_with_new() : std::vector<CheckpointName>()) {
    if (name != name_) save.kept.push_back(ref_of(name));
  }
  for (uint32_t shard = 0; shard < context_.shard_count(); ++shard) {
    context_.tell(context_.shards, shard, save);
    awaited_.insert(shard);
    save.progress->states.clear();
  }
}

std::vector<CheckpointName> SaveCoordinator::retained_with_new() const {
  std::vector<CheckpointName> names = {name_};
  for (const CheckpointName& older : retained_) {
    if (names.size() < context_.spec.checkpoint_keep && older.step != names.back().step) {
      names.push_back(older);
    }
  }
  return names;
}

// After a failure this only clears away the parts that were written, to give their room back.
void SaveCoordinator::mark(Stage stage, uint32_t shards) {
  stage_ = stage;
  msg::Mark request;
  if (error_.empty()) request.name = new_ref(name_);
  // Shard 0 prunes with the others, so that its failure to mark has removed nothing.
  request.newest = stage == Stage::kMarking ? 0 : name_.serial;
  for (const CheckpointName& name : retained_) request.keep.push_back(ref_of(name));
  for (uint32_t shard = 0; shard < shards; ++shard) {
    context_.tell(context_.shards, shard, request);
    awaited_.insert(shard);
  }
}

std::optional<std::string> SaveCoordinator::on_saved(uint32_t shard, const msg::Saved& answer) {
  expect(awaited_.erase(shard) == 1, "a save ended out of turn");
  if (!answer.error.empty()) {
    const std::string what =
        fmt::format("on {}: {}", context_.server(shard), printable(answer.error));
    if (stage_ == Stage::kPruning) {
      context_.alert("old checkpoints could not be tidied " + what);
    } else if (error_.empty()) {
      error_ = fmt::format("the checkpoint of step {} failed {}", name_.step, what);
    }
  }
  if (!awaited_.empty()) return std::nullopt;

  if (stage_ == Stage::kWriting && error_.empty()) {
    mark(Stage::kMarking, 1);
  } else if (stage_ != Stage::kPruning) {
    if (error_.empty()) retained_ = retained_with_new();
    mark(Stage::kPruning, context_.shard_count());
  } else {
    stage_ = Stage::kIdle;
    if (error_.empty()) {
      context_.stats.on_checkpoint(
          {name_.step, context_.out.server().wall_clock(), seconds(context_.out.now() - began_)},
          context_.out.now());
      context_.out.note(fmt::format("checkpoint of step {} is durable, after {:.3f} s", name_.step,
                                    seconds(context_.out.now() - began_)));
    }
    return error_;
  }
  return std::nullopt;
}

std::string SaveCoordinator::waiting_for() const {
  if (awaited_.empty()) return {};
  return fmt::format("{} is still writing the checkpoint of step {}",
                     context_.server(*awaited_.begin()), name_.step);
}

}  // namespace shardstep
