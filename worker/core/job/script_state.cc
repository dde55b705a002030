#include "worker/core/job/script_state.h"

#include <algorithm>
#include <bit>

#include <fmt/format.h>

#include "common/base/arithmetic.h"
#include "common/base/text.h"
#include "worker/core/net/network.h"

namespace shardstep {
namespace {

/// States up to this size, or up to an eighth of the trained weights, go with every step, so that
/// any step can be saved after a failure.
constexpr uint64_t kSmallStates = 256U << 10U;

uint64_t state_bytes_per_step(const JobSpec& spec) {
  uint64_t weights = 0;
  for (const TensorSpec& tensor : spec.tensors) {
    if (tensor.kind == TensorKind::Parameter) weights += element_count(tensor) * sizeof(float);
  }
  return std::max(kSmallStates, weights / 8);
}

/// The first tensor of each group that was saved. Groups are known by their tensors, since one that
/// is added later moves those of tables along.
std::map<size_t, size_t> saved_members(const Progress& saved, const ParameterGroups& now) {
  std::map<size_t, size_t> members;
  for (size_t i = 0; i < std::min(now.of_tensor.size(), saved.group_of.size()); ++i) {
    if (now.of_tensor[i] >= 0 && saved.group_of[i] >= 0) members.emplace(now.of_tensor[i], i);
  }
  return members;
}

}  // namespace

const std::string& find_state(const Progress& progress, const std::string& name) {
  static const std::string kNone;
  const auto found = std::find_if(progress.states.begin(), progress.states.end(),
                                  [&](const NamedState& state) { return state.name == name; });
  return found == progress.states.end() ? kNone : found->value;
}

ScriptState::ScriptState(const JobSpec& spec, ModelAdapter& model)
    : spec_(spec),
      model_(model),
      first_groups_(model.groups()),
      tables_(std::count_if(spec.tensors.begin(), spec.tensors.end(),
                            [](const TensorSpec& t) { return t.kind == TensorKind::Table; })),
      bytes_per_step_(state_bytes_per_step(spec)) {}

void ScriptState::resume(Progress progress) {
  model_.unpack_resized_buffers(find_state(progress, kResizedBuffers), true);
  for (NamedState& state : std::exchange(progress.states, {})) {
    unclaimed_[state.name] = std::move(state.value);
  }
  first_step_ = progress.steps;
  // A scheduler that is yet to be made would take a restored rate for its starting one.
  if (!progress.scheduled) restore_groups(progress);
  resumed_from_ = std::move(progress);
}

// ---- Parameter groups ----

void ScriptState::restore_groups(const Progress& saved, bool only_new) {
  const ParameterGroups now = model_.groups();
  for (const auto& [group, tensor] : saved_members(saved, now)) {
    if (only_new && restored_[tensor] >= 0) continue;
    const Hyperparameters settings = settings_to_restore(saved, now, tensor);
    if (settings != now.settings[group]) model_.set_group(group, settings);
  }
  restored_ = now.of_tensor;
  has_restored_groups_ = true;
}

// A setting that the script now starts out with differently has been changed on purpose.
Hyperparameters ScriptState::settings_to_restore(const Progress& saved, const ParameterGroups& now,
                                                 size_t tensor) {
  Hyperparameters settings = saved.groups.at(saved.group_of[tensor]);
  const int64_t first = first_groups_.of_tensor[tensor];
  const auto saved_count = static_cast<int64_t>(saved.first_groups.size());
  const auto count = static_cast<int64_t>(first_groups_.settings.size());
  const bool is_table = spec_.tensors[tensor].kind == TensorKind::Table;
  const int64_t saved_first = is_table ? saved_count - (count - first) : saved.group_of[tensor];
  const bool was_there =
      is_table ? saved_first >= 0
               : first == saved_first && saved_first + static_cast<int64_t>(tables_) < saved_count;
  if (!was_there) return settings;
  const auto was = fields_of(saved.first_groups[saved_first]);
  const auto is = fields_of(first_groups_.settings[first]);
  for (size_t i = 0; i < is.size(); ++i) {
    const auto& [field, value] = is[i];
    if (value == was[i].second) continue;
    const bool follows_scheduler = saved.scheduled && field == "lr";
    if (!follows_scheduler) set_hyperparameter(settings, field, value);
    if (has_restored_groups_) continue;
    say(fmt::format(
        "{}: {} of parameter group {} was {} at the start and is now {}. {}", job_label(spec_),
        field, now.of_tensor[tensor], was[i].second, value,
        follows_scheduler ? "The restored scheduler overrides that." : "The new value holds."));
  }
  return settings;
}

void ScriptState::on_group_added() {
  if (resumed_from_ && has_restored_groups_) restore_groups(*resumed_from_, true);
}

std::optional<size_t> ScriptState::first_missing(const Progress& saved, const ParameterGroups& now,
                                                 bool in_added_group) const {
  for (size_t i = 0; i < std::min(now.of_tensor.size(), saved.group_of.size()); ++i) {
    if (saved.group_of[i] < 0 || now.of_tensor[i] >= 0) continue;
    if (!in_added_group || saved.group_of[i] + tables_ >= saved.first_groups.size()) return i;
  }
  return std::nullopt;
}

void ScriptState::check_groups(const Progress& saved, const ParameterGroups& now) {
  if (const auto tensor = first_missing(saved, now, true)) {
    throw MismatchError(fmt::format(
        "{}: by step {} the script had added parameter group {}, with {}, and this optimizer "
        "lacks it. Add the group whenever the job's step is at or past the one that adds it. To "
        "stop training those parameters, add the group and freeze them.",
        job_label(spec_), saved.steps, saved.group_of[*tensor],
        quote(spec_.tensors[*tensor].name)));
  }
  if (std::exchange(has_checked_groups_, true)) return;
  if (const auto tensor = first_missing(saved, now, false)) {
    say(fmt::format("{}: {} was in parameter group {} and is now in none, so it stops training.",
                    job_label(spec_), quote(spec_.tensors[*tensor].name), saved.group_of[*tensor]));
  }
  for (const auto& [group, tensor] : saved_members(saved, now)) {
    if (!has_restored_groups_ || restored_[tensor] >= 0) continue;
    const auto field =
        first_difference(saved.groups.at(saved.group_of[tensor]), now.settings[group]);
    if (!field) continue;
    say(fmt::format(
        "{}: {} of parameter group {} was {} in the checkpoint and is now {}. To have it restored, "
        "add the group before making the DistributedOptimizer.",
        job_label(spec_), field->name, group, field->first, field->second));
  }
}

// ---- Registered objects ----

void ScriptState::add(const std::string& name, Save save, Load load) {
  if (name.empty() || name.size() > limits::kNameBytes || !is_utf8(name)) {
    throw UsageError(
        fmt::format("a state's name must be 1 to {} bytes of UTF-8.", limits::kNameBytes));
  }
  if (registered_.contains(name) || is_own(name)) {
    throw UsageError(fmt::format("a state named {} is already registered.", quote(name)));
  }
  if (const auto stored = unclaimed_.find(name); stored != unclaimed_.end()) {
    load(stored->second);
    unclaimed_.erase(stored);
    // A scheduler's state leaves out the rate that it has set.
    if (resumed_from_ && resumed_from_->scheduled && model_.groups().scheduled)
      restore_groups(*resumed_from_);
  } else if (resumed_from_ && resumed_from_->steps > 0 && spec_.mode != Mode::Elastic) {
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

void ScriptState::keep(const char* name, std::string value) {
  unclaimed_.erase(name);
  if (!value.empty()) unclaimed_.emplace(name, std::move(value));
}

void ScriptState::restore(const Progress& progress) {
  resumed_from_.reset();
  if (!groups_at_step_0_) groups_at_step_0_ = model_.groups().settings;
  for (const auto& [name, object] : registered_) {
    const auto stored =
        std::find_if(progress.states.begin(), progress.states.end(),
                     [&name = name](const NamedState& state) { return state.name == name; });
    object.load(stored == progress.states.end() ? object.first_state : stored->value);
  }
  if (progress.steps > 0) {
    resumed_from_ = Progress{.steps = progress.steps,
                             .groups = progress.groups,
                             .first_groups = progress.first_groups,
                             .group_of = progress.group_of};
    return restore_groups(progress);
  }
  for (size_t group = 0; group < groups_at_step_0_->size(); ++group) {
    model_.set_group(group, (*groups_at_step_0_)[group]);
  }
}

void ScriptState::end_resumption(const ParameterGroups& now) {
  if (!resumed_from_) return;
  check_groups(*resumed_from_, now);
  const Progress saved = std::move(*resumed_from_);
  resumed_from_.reset();
  for (const auto& [name, value] : unclaimed_) {
    if (is_own(name)) continue;
    say(fmt::format("{}: the checkpoint has a state named {}, which nothing has registered yet.",
                    job_label(spec_), quote(name)));
  }
  if (saved.scheduled && !has_restored_groups_ && saved.steps > 0) {
    say(job_label(spec_) +
        ": a scheduler set the learning rate, and no state of it was restored. Unless the script "
        "places it by job.step, the schedule starts again. Use job.register_state().");
  }
}

std::vector<NamedState> ScriptState::capture() {
  std::vector<NamedState> states;
  states.reserve(registered_.size());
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
  interval_ = std::bit_ceil(divide_up(bytes, bytes_per_step_));
  return states;
}

msg::Report ScriptState::report(const ParameterGroups& groups, std::optional<uint64_t> step) {
  msg::Report report{
      .groups = groups.settings, .group_of = groups.of_tensor, .scheduled = groups.scheduled};
  // Until the script has made its scheduler and added its groups, the checkpoint knows better.
  if (resumed_from_ && resumed_from_->group_of.size() == groups.of_tensor.size()) {
    const bool lacks_scheduler = resumed_from_->scheduled && !has_restored_groups_ &&
                                 resumed_from_->groups.size() == groups.settings.size();
    if (lacks_scheduler || first_missing(*resumed_from_, groups, true)) {
      report.groups = resumed_from_->groups;
      report.group_of = resumed_from_->group_of;
      report.scheduled = resumed_from_->scheduled;
    }
  }
  // An open job's coordinator cannot wait for a worker to be asked. A young run reports after 1, 2,
  // 4 steps and so on, so that a failure never costs it more than half.
  report.withheld = step && !is_open(spec_) && *step % interval_ != 0 &&
                    !std::has_single_bit(*step - first_step_);
  if (!report.withheld) report.states = capture();
  return report;
}

}  // namespace shardstep
