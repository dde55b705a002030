#pragma once

#include <functional>
#include <map>
#include <optional>
#include <string>

#include "common/wire/message.h"
#include "worker/core/model/model_adapter.h"

namespace shardstep {

/// What a checkpoint holds of the script beside its tensors: hyperparameters, and the objects that
/// it has registered.
class ScriptState {
 public:
  using Save = std::function<std::string()>;
  using Load = std::function<void(const std::string&)>;

  // The states that Shardstep itself keeps.
  static constexpr const char* kResizedBuffers = "shardstep.resized_buffers";
  static constexpr const char* kBatching = "shardstep.batching";
  static constexpr const char* kOwedHooks = "shardstep.owed_hooks";
  static bool is_own(const std::string& name) {
    return name == kResizedBuffers || name == kBatching || name == kOwedHooks;
  }

  /// The arguments must outlive it.
  ScriptState(const JobSpec& spec, ModelAdapter& model);

  /// The parameter groups as the script made them.
  const std::vector<Hyperparameters>& first_groups() const { return first_groups_.settings; }

  void resume(Progress progress);
  /// Throws UsageError for a bad or taken name. If `save` or `load` throws, nothing is registered.
  void add(const std::string& name, Save save, Load load);
  /// Puts one of Shardstep's own states in later reports, or with an empty value takes it out.
  void keep(const char* name, std::string value);
  /// Gives a parameter group that the script has just added the settings that it was saved with.
  void on_group_added();
  /// From now on `add` restores nothing. Says what of the checkpoint has gone unused. Throws
  /// MismatchError, and changes nothing, if the script has yet to add a group that it had added.
  void end_resumption(const ParameterGroups& now);
  /// As that, with nothing said or checked.
  void disown_resumption() { resumed_from_.reset(); }

  /// For an elastic job: puts the groups and every registered object as `progress` has them, or
  /// else as they first were.
  void restore(const Progress& progress);

  /// With all the states.
  msg::Report full_report(const ParameterGroups& groups) { return report(groups, std::nullopt); }
  /// For the commit before this step. Large states come with only some, and are else withheld.
  msg::Report report(const ParameterGroups& groups, std::optional<uint64_t> step);

 private:
  struct Registered {
    Save save;
    Load load;
    /// Only kept for an elastic job.
    std::string first_state;
  };

  /// With `only_new`, just those that no call before has seen.
  void restore_groups(const Progress& saved, bool only_new = false);
  /// The saved settings of the group that has `tensor`, but for what the script has changed.
  Hyperparameters settings_to_restore(const Progress& saved, const ParameterGroups& now,
                                      size_t tensor);
  /// A tensor that the optimizer had in `saved`, and does not have now.
  std::optional<size_t> first_missing(const Progress& saved, const ParameterGroups& now,
                                      bool in_added_group) const;
  void check_groups(const Progress& saved, const ParameterGroups& now);
  std::vector<NamedState> capture();

  const JobSpec& spec_;
  ModelAdapter& model_;
  const ParameterGroups first_groups_;
  /// How many groups belong to tables. They come last.
  const size_t tables_;
  /// What a step may carry of the states, on average.
  const uint64_t bytes_per_step_;
  std::map<std::string, Registered> registered_;
  /// As they were at the first restore(), when any scheduler had been made.
  std::optional<std::vector<Hyperparameters>> groups_at_step_0_;
  /// Restored states that nothing has asked for, and Shardstep's own. They stay in later
  /// checkpoints.
  std::map<std::string, std::string> unclaimed_;
  /// Without its states. It lasts until the next step.
  std::optional<Progress> resumed_from_;
  bool has_restored_groups_ = false;
  /// ParameterGroups::of_tensor when they were last restored.
  std::vector<int32_t> restored_;
  bool has_checked_groups_ = false;
  uint64_t first_step_ = 0;
  /// Steps from one report of the states to the next: a power of two, so that ranks coincide.
  uint64_t interval_ = 1;
};

/// The value of the state of that name, or an empty one.
const std::string& find_state(const Progress& progress, const std::string& name);

}  // namespace shardstep
