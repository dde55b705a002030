#include "worker/core/modes/post_step_edit_detector.h"

#include <algorithm>

#include <fmt/format.h>

#include "common/base/text.h"

namespace shardstep {
namespace {

std::set<std::string> differences(const msg::Report& before, const msg::Report& after) {
  std::set<std::string> found;
  const size_t groups = before.group_of == after.group_of ? before.groups.size() : 0;
  for (size_t group = 0; group < std::min(groups, after.groups.size()); ++group) {
    const auto was = fields_of(before.groups[group]);
    const auto is = fields_of(after.groups[group]);
    for (size_t i = 0; i < was.size(); ++i) {
      if (was[i] != is[i])
        found.insert(fmt::format("{} of parameter group {}", is[i].first, group));
    }
  }
  for (const NamedState& was : before.states) {
    const auto has_changed = [&](const NamedState& is) {
      return is.name == was.name && is.value != was.value;
    };
    if (!ScriptState::is_own(was.name) &&
        std::any_of(after.states.begin(), after.states.end(), has_changed)) {
      found.insert("the registered state " + quote(was.name));
    }
  }
  return found;
}

UsageError undone(const std::string& what, bool in_body) {
  return UsageError(fmt::format(
      "{} was changed {}, and an elastic job would undo that: each slot starts from what the last "
      "step's step() saw. Give a scheduler to slots() or loader() as scheduler=, and do not step "
      "it yourself. Update registered state in each_step=. Change anything else before step(), as "
      "a function of the step.",
      what, in_body ? "after step()" : "between two loops"));
}

}  // namespace

void PostStepEditDetector::on_step(uint64_t step, const msg::Report& report,
                                   std::span<const TensorView> values) {
  seen_ = report;
  step_ = step;
  buffers_.clear();
  for (size_t i = 0; i < values.size(); ++i) {
    if (worker_.spec.tensors[i].kind != TensorKind::Buffer || values[i].elements == 0) continue;
    buffers_.emplace_back(
        i, TensorFingerprint(*worker_.packer, values[i], static_cast<int64_t>(step)));
  }
}

void PostStepEditDetector::on_loop_end() {
  seen_ = look();
  step_.reset();
}

PostStepEditDetector::Changes PostStepEditDetector::take_changes() {
  const auto seen = std::exchange(seen_, std::nullopt);
  if (!seen) return {};
  const auto is_excused = [&](const std::string& what) { return step_ && excused_.contains(what); };
  const msg::Report now = look();
  Changes changes = differences(*seen, now);
  std::erase_if(changes, is_excused);
  if (changes.empty()) return {};
  for (const std::string& restless : differences(now, look())) {
    changes.erase(restless);
    excused_.insert(restless);
  }
  return changes;
}

void PostStepEditDetector::check(bool has_advance) {
  const auto buffers = std::exchange(buffers_, {});
  doubtful_ = take_changes();
  if (!doubtful_.empty() && !(has_advance && step_))
    throw undone(*doubtful_.begin(), step_.has_value());
  if (buffers.empty()) return;
  const std::vector<TensorView> values = worker_.values();
  for (const auto& [i, fingerprint] : buffers) {
    if (!fingerprint.has_same_values(*worker_.packer, values[i]))
      throw undone("the buffer " + quote(worker_.spec.tensors[i].name), true);
  }
}

void PostStepEditDetector::advance(uint64_t step, const std::function<void()>& hook) {
  // Only the very next step tells whether the hook does what the body did.
  if (doubtful_.empty() || step_ != step - 1) return hook();
  const msg::Report before = look();
  hook();
  excused_.merge(differences(before, look()));
  for (const std::string& what : std::exchange(doubtful_, {})) {
    if (!excused_.contains(what)) throw undone(what, true);
  }
}

void PostStepEditDetector::warn() {
  if (step_) return;
  for (const std::string& what : take_changes()) {
    say(fmt::format("{}: warning: {} was changed after the loop, and the checkpoint lacks that.",
                    job_label(worker_.spec), what));
  }
}

}  // namespace shardstep
