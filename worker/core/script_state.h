#pragma once

#include <functional>
#include <map>
#include <optional>
#include <string>

#include "common/message.h"
#include "worker/core/model.h"

namespace shardstep {

/// What a checkpoint holds of the script beside its tensors: hyperparameters, and the objects that
/// it has registered.
class ScriptState {
 public:
  using Save = std::function<std::string()>;
  using Load = std::function<void(const std::string&)>;

  /// The arguments must outlive it.
  ScriptState(const JobSpec& spec, Model& model);

  /// The parameter groups as the script made them.
  const std::vector<Hyperparameters>& first_groups() const { return first_groups_; }

  void resume(Progress progress);
  /// Throws UsageError for a bad or taken name. If `save` or `load` throws, nothing is registered.
  void add(const std::string& name, Save save, Load load);
  /// From now on `add` restores nothing. Says what of the checkpoint has gone unused.
  void end_resumption();

  /// For an elastic job: puts the groups and every registered object as `progress` has them, or
  /// else as they first were.
  void restore(const Progress& progress);

  /// Unless `in_full` is set, large states are withheld.
  msg::Report report(const Groups& groups, bool in_full);

 private:
  struct Registered {
    Save save;
    Load load;
    /// Only kept for an elastic job.
    std::string first_state;
  };

  void restore_groups(const Progress& saved);
  std::vector<NamedState> capture();

  const JobSpec& spec_;
  Model& model_;
  std::vector<Hyperparameters> first_groups_;
  std::map<std::string, Registered> registered_;
  /// As they were at the first restore(), when any scheduler had been made.
  std::optional<std::vector<Hyperparameters>> groups_at_step_0_;
  /// Restored states that nothing has asked for. They stay in later checkpoints.
  std::map<std::string, std::string> unclaimed_;
  /// Until the first step of a resumed run.
  std::optional<Progress> resumed_from_;
  bool has_restored_groups_ = false;
  bool is_large_ = false;
};

}  // namespace shardstep
