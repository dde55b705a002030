#include "server/coordinator/restore_coordinator.h"

#include <algorithm>
#include <set>

#include <fmt/format.h>

#include "server/protocol/checkpoint_ref.h"
#include "server/protocol/message_checks.h"

namespace shardstep {

void RestoreCoordinator::start(const msg::Continuation* continuation) {
  continues_ = continuation != nullptr;
  lineage_ = continues_ ? continuation->lineage : static_cast<uint64_t>(context_.out.epoch());
  restored_.round = continues_ ? continuation->round : 0;
  restored_.last_serial = context_.plan.map.term;
  if (context_.plan.position) return begin(wire::Source::Memory);
  stage_ = Stage::kSurveying;
  context_.tell_all(context_.shards, msg::Survey{});
}

bool RestoreCoordinator::on_message(uint32_t shard, Message& message) {
  if (auto* survey = message.as<msg::Surveyed>()) {
    expect(stage_ == Stage::kSurveying, "a survey is out of turn");
    for (const msg::StoredPart& part : survey->parts) name_of(part.name);
    surveys_[shard] = std::move(*survey);
    if (surveys_.size() == context_.shard_count()) choose();
  } else if (const auto* run = message.as<msg::Misplaced>()) {
    expect(stage_ == Stage::kLoading || stage_ == Stage::kMoving, "values were moved out of turn");
    context_.tell(context_.shards, run->shard,
                  msg::Move{.tensor = run->tensor, .array = run->array, .first = run->first},
                  message.payload());
  } else if (auto* loaded = message.as<msg::Loaded>()) {
    expect(stage_ >= Stage::kLoading && stage_ <= Stage::kBeginning, "a load ended out of turn");
    answers_[shard] = std::move(*loaded);
    if (answers_.size() == context_.shard_count()) on_all_loaded();
  } else {
    return false;
  }
  return true;
}

void RestoreCoordinator::choose() {
  std::set<CheckpointName> marked;
  for (const auto& [shard, survey] : surveys_) {
    for (const auto& mark : survey.marks) {
      marked.insert(name_of(mark));
      restored_.last_serial = std::max(restored_.last_serial, mark.serial);
    }
    for (const msg::StoredPart& part : survey.parts) {
      restored_.last_serial = std::max(restored_.last_serial, part.name->serial);
    }
  }
  auto& marks = restored_.checkpoints;
  marks.assign(marked.rbegin(), marked.rend());
  // An election has seen the backups' folders too.
  if (!context_.plan.checkpoints.empty()) marks = context_.plan.checkpoints;

  if (marks.empty()) {
    if (const auto objection = objection_to_starting())
      return context_.fail_with<DataError>(*objection);
    if (context_.spec.resume == Resume::Must) {
      return context_.fail_with<DataError>(
          "there is no checkpoint to resume from on these servers, and resume is \"must\". Check "
          "the job's name and the servers' data folders.");
    }
    restored_.job_id = static_cast<uint64_t>(context_.out.epoch());
    return begin(wire::Source::Empty);
  }
  if (context_.spec.resume == Resume::Never) {
    return context_.fail_with<MismatchError>(fmt::format(
        "it already has a checkpoint, of step {}, and resume is \"never\". Choose another job "
        "name, or remove that job with `shardstep jobs delete`.",
        marks.front().step));
  }
  // A reshard that was cut short leaves a checkpoint for both counts.
  const CheckpointName newest = marks.front();
  std::erase_if(marks, [&](const auto& mark) { return mark.shards != context_.shard_count(); });
  if (marks.empty() || marks.front().serial != newest.serial) {
    return context_.fail_with<MismatchError>(fmt::format(
        "its checkpoint of step {} is in {} shards, and the server list has {}. List all of its "
        "servers, or convert it with `shardstep-ckpt reshard`.",
        newest.step, newest.shards, context_.shard_count()));
  }
  if (const auto objection = objection_to_folders())
    return context_.fail_with<DataError>(*objection);
  load_newest();
}

void RestoreCoordinator::begin(wire::Source source) {
  stage_ = is_replicated(context_.spec) || continues_ ? Stage::kBeginning : Stage::kDone;
  if (stage_ == Stage::kDone) return;
  msg::Begin request;
  request.source = source;
  request.position = boxed(context_.plan.position.value_or(
      Position{.term = context_.plan.map.term, .round = restored_.round}));
  request.lineage = lineage_;
  restored_.round = request.position->round;
  context_.tell_all(context_.shards, request);
}

void RestoreCoordinator::take_up(const msg::Describe* description) {
  expect(description != nullptr && description->progress,
         "a shard has a version that nothing describes");
  restored_.origin = Origin::Resumed;
  restored_.progress = *description->progress;
  restored_.job_id = description->job_id;
  restored_.runs = description->runs;
  restored_.checkpoints = context_.plan.checkpoints;
  restored_.description = *description;
}

std::optional<std::string> RestoreCoordinator::objection_to_starting() const {
  if (is_replicated(context_.spec)) return std::nullopt;  // The election has looked.
  for (const auto& [shard, survey] : surveys_) {
    for (const msg::StoredPart& part : survey.parts) {
      if (part.name->step != 0) return unmarked_part(context_.server(shard), part.name->step);
    }
  }
  return std::nullopt;
}

std::optional<std::string> RestoreCoordinator::objection_to_folders() const {
  const auto& marks = restored_.checkpoints;
  const uint64_t job_id = surveys_.begin()->second.job_id;
  for (const auto& [shard, survey] : surveys_) {
    if (job_id != 0 && survey.job_id != 0 && survey.job_id != job_id) {
      return fmt::format(
          "the data folders of {} and {} are from two different jobs of this name. Use folders "
          "that belong together.",
          context_.server(0), context_.server(shard));
    }
  }
  for (const auto& [shard, survey] : surveys_) {
    const auto is_newest = [&](const auto& mark) { return name_of(mark) == marks.front(); };
    bool knows_newest = std::any_of(survey.marks.begin(), survey.marks.end(), is_newest);
    std::optional<uint32_t> held;
    for (const msg::StoredPart& part : survey.parts) {
      const bool complete =
          std::binary_search(marks.begin(), marks.end(), name_of(part.name), std::greater<>());
      if (complete && held != shard) held = part.shard;
      knows_newest = knows_newest || is_newest(part.name);
    }
    if (!held) {
      return fmt::format(
          "shard {} of {} is missing: {} has no part of the checkpoint of step {}, or of any "
          "other. Start that server on the data folder that it had, or remove the job with "
          "`shardstep jobs delete --force`.",
          shard, context_.shard_count(), context_.server(shard), marks.front().step);
    }
    if (held != shard) {
      return fmt::format(
          "{} holds shard {}, and the server list has it in place {}. List the servers in the "
          "order "
          "that the job had.",
          context_.server(shard), *held, shard);
    }
    if (!knows_newest) {
      return fmt::format(
          "the data folder of {} is older than the others: it has no trace of the checkpoint of "
          "step "
          "{}. Bring its newer files, or remove that step's files from the other folders.",
          context_.server(shard), marks.front().step);
    }
  }
  return std::nullopt;
}

void RestoreCoordinator::load_newest() {
  stage_ = Stage::kLoading;
  msg::Load load;
  load.name = new_ref(candidate());
  load.window = window_for(context_.shard_count());
  context_.tell_all(context_.shards, load);
}

// Values move in rounds. A shard answers a Load only once it has the Moves that were sent before
// it, so no server ever holds more than two rounds' values, however slow a link is.
uint64_t RestoreCoordinator::window_for(uint32_t senders) const {
  constexpr uint64_t kBytesPerRound = uint64_t{8} << 20U;
  const bool all_know = std::all_of(surveys_.begin(), surveys_.end(),
                                    [](const auto& entry) { return entry.second.windowed; });
  return all_know ? kBytesPerRound / senders : 0;
}

void RestoreCoordinator::on_all_loaded() {
  const auto answers = std::exchange(answers_, {});
  if (stage_ == Stage::kBeginning) {
    if (context_.plan.position) take_up(answers.begin()->second.description.get());
    stage_ = Stage::kDone;
    return;
  }
  auto& checkpoints = restored_.checkpoints;
  for (const auto& [shard, answer] : answers) {
    if (answer.damage.empty()) continue;
    const std::string what =
        fmt::format("the checkpoint of step {} is damaged in shard {}, on {}: {}", candidate().step,
                    shard, context_.server(shard), printable(answer.damage));
    if (damaged_ == 0 && context_.plan.spared.contains(shard)) {
      return context_.interrupt(
          PeerLostError(context_.out.labelled(what + " Another server has a copy.")));
    }
    if (damaged_ + 1 == checkpoints.size()) {
      return context_.fail_with<DataError>(
          what + " There is no older one. Restore the folders from a backup, or delete the job.");
    }
    ++damaged_;
    context_.alert(fmt::format("{} Falling back to step {}.", what, candidate().step));
    return load_newest();
  }
  if (stage_ == Stage::kSealing) {
    checkpoints.erase(checkpoints.begin(), checkpoints.begin() + std::exchange(damaged_, 0));
    return begin(wire::Source::Checkpoint);
  }
  if (stage_ == Stage::kLoading && !inherit(answers)) return;
  const auto senders = std::count_if(answers.begin(), answers.end(),
                                     [](const auto& entry) { return entry.second.more; });
  if (senders == 0) {
    stage_ = Stage::kSealing;
    return context_.tell_all(context_.shards, msg::Seal{});
  }
  stage_ = Stage::kMoving;
  msg::Load load;
  load.window = window_for(senders);
  load.continues = true;
  context_.tell_all(context_.shards, load);
}

bool RestoreCoordinator::inherit(const std::map<uint32_t, msg::Loaded>& answers) {
  const msg::Loaded& first = answers.begin()->second;
  for (const auto& [shard, answer] : answers) {
    if (answer.job_id == first.job_id && answer.checkpoint_id == first.checkpoint_id) continue;
    context_.fail_with<DataError>(
        fmt::format("the data folders of {} and {} are from {}. Use folders that belong together.",
                    context_.server(0), context_.server(shard),
                    answer.job_id == first.job_id ? "two copies of the job that have trained apart"
                                                  : "two different jobs of this name"));
    return false;
  }
  expect(first.progress != nullptr, "a checkpoint came without its progress");
  check_state(context_.spec, 0, first.index.get());
  restored_.index = *first.index;
  restored_.origin = first.imported ? Origin::Imported : Origin::Resumed;
  restored_.progress = *first.progress;
  restored_.job_id = first.job_id;
  restored_.runs = first.runs;
  return true;
}

std::string RestoreCoordinator::waiting_for() const {
  const bool surveying = stage_ == Stage::kSurveying;
  uint32_t late = 0;
  while (surveying ? surveys_.contains(late) : answers_.contains(late)) ++late;
  if (late >= context_.shard_count()) return {};
  if (stage_ == Stage::kBeginning) return context_.server(late) + " has not reached its backups";
  if (!surveying && restored_.checkpoints.empty()) return {};
  return context_.server(late) + (surveying ? " is looking for checkpoints"
                                            : fmt::format(" is loading step {}", candidate().step));
}

}  // namespace shardstep
