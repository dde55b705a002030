#include "worker/core/script_state.h"

#include <algorithm>

#include <fmt/format.h>

#include "common/text.h"
#include "worker/core/network.h"

namespace shardstep {
namespace {

/// States up to this size go with every step, so that any step can be saved after a failure.
constexpr size_t kSmallStates = 64U << 10U;

}  // namespace

ScriptState::ScriptState(const JobSpec& spec, Model& model)
    : spec_(spec), model_(model), first_groups_(model.groups().settings) {}

void ScriptState::resume(Progress progress) {
  for (NamedState& state : std::exchange(progress.states, {})) {
    unclaimed_[state.name] = std::move(state.value);
  }
  // A scheduler that is yet to be made would take a restored rate for its starting one.
  if (!progress.scheduled) restore_groups(progress);
  resumed_from_ = std::move(progress);
}

// A setting that the script now starts out with differently has been changed on purpose.
void ScriptState::restore_groups(const Progress& saved) {
  const Groups now = model_.groups();
  // Groups are known by their tensors, since one that is added later moves those of tables along.
  std::map<size_t, size_t> places;
  for (size_t i = 0; i < std::min(now.of_tensor.size(), saved.group_of.size()); ++i) {
    if (now.of_tensor[i] >= 0 && saved.group_of[i] >= 0)
      places.emplace(now.of_tensor[i], saved.group_of[i]);
  }
  for (const auto& [group, place] : places) {
    Hyperparameters settings = saved.groups.at(place);
    if (group == place && group < std::min(first_groups_.size(), saved.first_groups.size())) {
      const auto was = fields_of(saved.first_groups[group]);
      const auto is = fields_of(first_groups_[group]);
      for (size_t i = 0; i < is.size(); ++i) {
        const auto& [field, value] = is[i];
        if (value == was[i].second) continue;
        const bool follows_scheduler = saved.scheduled && field == "lr";
        if (!follows_scheduler) set_hyperparameter(settings, field, value);
        if (has_restored_groups_) continue;
        say(fmt::format(
            "{}: {} of parameter group {} was {} at the start and is now {}. {}", job_label(spec_),
            field, group, was[i].second, value,
            follows_scheduler ? "The restored scheduler overrides that." : "The new value holds."));
      }
    }
    if (settings != now.settings[group]) model_.set_group(group, settings);
  }
  has_restored_groups_ = true;
}

void ScriptState::add(const std::string& name, Save save, Load load) {
  if (name.empty() || name.size() > limits::kNameBytes || !is_utf8(name)) {
    throw UsageError(
        fmt::format("a state's name must be 1 to {} bytes of UTF-8.", limits::kNameBytes));
  }
  if (registered_.contains(name)) {
    throw UsageError(fmt::format("a state named {} is already registered.", quote(name)));
  }
  if (const auto stored = unclaimed_.find(name); stored != unclaimed_.end()) {
    load(stored->second);
    unclaimed_.erase(stored);
    // A scheduler's state leaves out the rate that it has set.
    if (resumed_from_ && resumed_from_->scheduled && model_.groups().scheduled)
      restore_groups(*resumed_from_);
  } else if (resumed_from_ && resumed_from_->steps > 0) {
    say(fmt::format("{}: the checkpoint has no state named {}, so that object starts afresh.",
                    job_label(spec_), quote(name)));
  }
  std::string first_state = spec_.mode == Mode::Elastic ? save() : std::string();
  registered_[name] = {std::move(save), std::move(load), std::move(first_state)};
  try {
    capture();
  } catch (...) {
    registered_.erase(name);
    throw;
  }
}

void ScriptState::restore(const Progress& progress) {
  if (!groups_at_step_0_) groups_at_step_0_ = model_.groups().settings;
  for (const auto& [name, object] : registered_) {
    const auto stored =
        std::find_if(progress.states.begin(), progress.states.end(),
                     [&name = name](const NamedState& state) { return state.name == name; });
    object.load(stored == progress.states.end() ? object.first_state : stored->value);
  }
  if (progress.steps > 0) return restore_groups(progress);
  for (size_t group = 0; group < groups_at_step_0_->size(); ++group) {
    model_.set_group(group, (*groups_at_step_0_)[group]);
  }
}

void ScriptState::end_resumption() {
  const auto saved = std::exchange(resumed_from_, std::nullopt);
  if (!saved) return;
  for (const auto& [name, value] : unclaimed_) {
    say(fmt::format("{}: the checkpoint has a state named {}, which nothing has registered yet.",
                    job_label(spec_), quote(name)));
  }
  if (saved->scheduled && !has_restored_groups_ && saved->steps > 0) {
    say(job_label(spec_) +
        ": a scheduler set the learning rate, and no state of it was restored. Unless the script "
        "places it by job.step, the schedule starts again. Use job.register_state().");
  }
}

std::vector<NamedState> ScriptState::capture() {
  std::vector<NamedState> states;
  for (const auto& [name, object] : registered_)
    states.push_back({.name = name, .value = object.save()});
  for (const auto& [name, value] : unclaimed_) states.push_back({.name = name, .value = value});
  size_t bytes = 0;
  for (const NamedState& state : states) bytes += state.name.size() + state.value.size();
  if (const size_t limit = limits::kStateBytes / spec_.world_size; bytes > limit) {
    throw UsageError(fmt::format(
        "the registered states take {}, and each rank may have {}. Keep large tensors as buffers "
        "of the model.",
        format_bytes(bytes), format_bytes(limit)));
  }
  is_large_ = bytes > kSmallStates;
  return states;
}

msg::Report ScriptState::report(const Groups& groups, bool in_full) {
  msg::Report report{
      .groups = groups.settings, .group_of = groups.of_tensor, .scheduled = groups.scheduled};
  // Until the scheduler is made and restored, the checkpoint knows better than the optimizer.
  if (resumed_from_ && resumed_from_->scheduled && !has_restored_groups_ &&
      resumed_from_->groups.size() == groups.settings.size()) {
    report.groups = resumed_from_->groups;
    report.scheduled = true;
  }
  in_full = in_full || is_open(spec_);  // Its coordinator cannot wait for a worker to be asked.
  if (in_full || !is_large_) report.states = capture();
  report.withheld = !in_full && is_large_;
  if (report.withheld) report.states.clear();
  return report;
}

}  // namespace shardstep
