#include "server/coordinator/restorer.h"

#include <algorithm>
#include <set>

#include <fmt/format.h>

#include "server/protocol/checkpoint_ref.h"
#include "server/protocol/decision.h"

namespace shardstep {

void Restorer::start() {
  stage_ = Stage::kSurveying;
  crew_.tell_all(crew_.shards, msg::Survey{});
}

bool Restorer::on_message(uint32_t shard, Message& message) {
  if (auto* survey = message.as<msg::Surveyed>()) {
    expect(stage_ == Stage::kSurveying, "a survey is out of turn");
    for (const msg::StoredPart& part : survey->parts) name_of(part.name);
    surveys_[shard] = std::move(*survey);
    if (surveys_.size() == crew_.shard_count()) choose();
  } else if (const auto* run = message.as<msg::Misplaced>()) {
    expect(stage_ == Stage::kLoading || stage_ == Stage::kMoving, "values were moved out of turn");
    crew_.tell(crew_.shards, run->shard,
               msg::Move{.tensor = run->tensor, .array = run->array, .first = run->first},
               message.payload());
  } else if (auto* loaded = message.as<msg::Loaded>()) {
    expect(stage_ >= Stage::kLoading && stage_ <= Stage::kSealing, "a load ended out of turn");
    answers_[shard] = std::move(*loaded);
    if (answers_.size() == crew_.shard_count()) on_all_loaded();
  } else {
    return false;
  }
  return true;
}

void Restorer::choose() {
  std::set<CheckpointName> marked;
  for (const auto& [shard, survey] : surveys_) {
    for (const auto& mark : survey.marks) {
      marked.insert(name_of(mark));
      heritage_.last_serial = std::max(heritage_.last_serial, mark.serial);
    }
    for (const msg::StoredPart& part : survey.parts) {
      heritage_.last_serial = std::max(heritage_.last_serial, part.name->serial);
    }
  }
  auto& marks = heritage_.checkpoints;
  marks.assign(marked.rbegin(), marked.rend());

  if (marks.empty()) {
    if (const auto objection = objection_to_starting())
      return crew_.fail_with<DataError>(*objection);
    if (crew_.spec.resume == Resume::Must) {
      return crew_.fail_with<DataError>(
          "there is no checkpoint to resume from on these servers, and resume is \"must\". Check "
          "the job's name and the servers' data folders.");
    }
    heritage_.job_id = static_cast<uint64_t>(crew_.out.epoch());
    stage_ = Stage::kDone;
    return;
  }
  if (crew_.spec.resume == Resume::Never) {
    return crew_.fail_with<MismatchError>(fmt::format(
        "it already has a checkpoint, of step {}, and resume is \"never\". Choose another job "
        "name, or remove that job with `shardstep jobs delete`.",
        marks.front().step));
  }
  // A reshard that was cut short leaves a checkpoint for both counts.
  const CheckpointName newest = marks.front();
  std::erase_if(marks, [&](const auto& mark) { return mark.shards != crew_.shard_count(); });
  if (marks.empty() || marks.front().serial != newest.serial) {
    return crew_.fail_with<MismatchError>(fmt::format(
        "its checkpoint of step {} is in {} shards, and the server list has {}. List all of its "
        "servers, or convert it with `shardstep-ckpt reshard`.",
        newest.step, newest.shards, crew_.shard_count()));
  }
  if (const auto objection = objection_to_folders()) return crew_.fail_with<DataError>(*objection);
  load_newest();
}

std::optional<std::string> Restorer::objection_to_starting() const {
  for (const auto& [shard, survey] : surveys_) {
    for (const msg::StoredPart& part : survey.parts) {
      if (part.name->step == 0) continue;
      return fmt::format(
          "{} has a part of step {}, and no checkpoint is marked as complete. If the folders were "
          "copied, copy their empty .done files too. To start again, delete the job.",
          crew_.server(shard), part.name->step);
    }
  }
  return std::nullopt;
}

std::optional<std::string> Restorer::objection_to_folders() const {
  const auto& marks = heritage_.checkpoints;
  const uint64_t job_id = surveys_.begin()->second.job_id;
  for (const auto& [shard, survey] : surveys_) {
    if (job_id != 0 && survey.job_id != 0 && survey.job_id != job_id) {
      return fmt::format(
          "the data folders of {} and {} are from two different jobs of this name. Use folders "
          "that belong together.",
          crew_.server(0), crew_.server(shard));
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
          shard, crew_.shard_count(), crew_.server(shard), marks.front().step);
    }
    if (held != shard) {
      return fmt::format(
          "{} holds shard {}, and the server list has it in place {}. List the servers in the "
          "order "
          "that the job had.",
          crew_.server(shard), *held, shard);
    }
    if (!knows_newest) {
      return fmt::format(
          "the data folder of {} is older than the others: it has no trace of the checkpoint of "
          "step "
          "{}. Bring its newer files, or remove that step's files from the other folders.",
          crew_.server(shard), marks.front().step);
    }
  }
  return std::nullopt;
}

void Restorer::load_newest() {
  stage_ = Stage::kLoading;
  msg::Load load;
  load.name = new_ref(candidate());
  load.window = window_for(crew_.shard_count());
  crew_.tell_all(crew_.shards, load);
}

// Values move in rounds. A shard answers a Load only once it has the Moves that were sent before
// it, so no server ever holds more than two rounds' values, however slow a link is.
uint64_t Restorer::window_for(uint32_t senders) const {
  constexpr uint64_t kBytesPerRound = uint64_t{8} << 20U;
  const bool all_know = std::all_of(surveys_.begin(), surveys_.end(),
                                    [](const auto& entry) { return entry.second.windowed; });
  return all_know ? kBytesPerRound / senders : 0;
}

void Restorer::on_all_loaded() {
  const auto answers = std::exchange(answers_, {});
  auto& checkpoints = heritage_.checkpoints;
  for (const auto& [shard, answer] : answers) {
    if (answer.damage.empty()) continue;
    const std::string what =
        fmt::format("the checkpoint of step {} is damaged in shard {}, on {}: {}", candidate().step,
                    shard, crew_.server(shard), printable(answer.damage));
    if (damaged_ + 1 == checkpoints.size()) {
      return crew_.fail_with<DataError>(
          what + " There is no older one. Restore the folders from a backup, or delete the job.");
    }
    ++damaged_;
    crew_.alert(fmt::format("{} Falling back to step {}.", what, candidate().step));
    return load_newest();
  }
  if (stage_ == Stage::kSealing) {
    checkpoints.erase(checkpoints.begin(), checkpoints.begin() + std::exchange(damaged_, 0));
    stage_ = Stage::kDone;
    return;
  }
  if (stage_ == Stage::kLoading && !inherit(answers)) return;
  const auto senders = std::count_if(answers.begin(), answers.end(),
                                     [](const auto& entry) { return entry.second.more; });
  if (senders == 0) {
    stage_ = Stage::kSealing;
    return crew_.tell_all(crew_.shards, msg::Seal{});
  }
  stage_ = Stage::kMoving;
  msg::Load load;
  load.window = window_for(senders);
  load.continues = true;
  crew_.tell_all(crew_.shards, load);
}

bool Restorer::inherit(const std::map<uint32_t, msg::Loaded>& answers) {
  const msg::Loaded& first = answers.begin()->second;
  for (const auto& [shard, answer] : answers) {
    if (answer.job_id == first.job_id && answer.checkpoint_id == first.checkpoint_id) continue;
    crew_.fail_with<DataError>(
        fmt::format("the data folders of {} and {} are from {}. Use folders that belong together.",
                    crew_.server(0), crew_.server(shard),
                    answer.job_id == first.job_id ? "two copies of the job that have trained apart"
                                                  : "two different jobs of this name"));
    return false;
  }
  expect(first.progress != nullptr, "a checkpoint came without its progress");
  check_state(crew_.spec, 0, first.index.get());
  heritage_.index = *first.index;
  heritage_.origin = first.imported ? Origin::Imported : Origin::Resumed;
  heritage_.progress = *first.progress;
  heritage_.job_id = first.job_id;
  heritage_.runs = first.runs;
  return true;
}

std::string Restorer::waiting_for() const {
  const bool surveying = stage_ == Stage::kSurveying;
  uint32_t late = 0;
  while (surveying ? surveys_.contains(late) : answers_.contains(late)) ++late;
  if (late >= crew_.shard_count() || (!surveying && heritage_.checkpoints.empty())) return {};
  return crew_.server(late) + (surveying ? " is looking for checkpoints"
                                         : fmt::format(" is loading step {}", candidate().step));
}

}  // namespace shardstep
