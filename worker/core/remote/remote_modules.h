#pragma once

#include <vector>

#include "worker/core/model/model_adapter.h"
#include "worker/core/net/client_events.h"
#include "worker/core/settings/settings.h"

namespace shardstep {

/// The remote modules in a worker's model, as a part of its job. Their tensors come last in the
/// manifest. Their hosts push gradients and take weights themselves, and this worker commits for
/// them, so one decision covers all.
class RemoteModules {
 public:
  /// Throws UsageError if this kind of job cannot have them.
  RemoteModules(ModelAdapter& model, const Settings& settings, bool with_buffers,
                size_t local_tensors);
  RemoteModules(const RemoteModules&) = delete;
  RemoteModules& operator=(const RemoteModules&) = delete;
  ~RemoteModules() { leave(); }

  std::vector<TensorSpec> add_tensors(std::vector<TensorSpec> local) const;
  /// Throws UsageError unless the hosts' optimizers are of the worker's class, if it needs one.
  OptimizerKind shared_optimizer(OptimizerKind own) const;
  /// Throws UsageError, naming `call`, if any is trained.
  void refuse(const char* call) const;

  /// Returns once the hosts have opened the shards, and have any weights that those hold.
  void enlist(JobSpec spec, const Admission& admission, Origin origin);
  /// Has the hosts push their part of a Step or a SetWeights, and enters it in `commit`.
  void push(msg::Commit& commit, int64_t steps);
  void on_round(const msg::Done& done);
  void zero_gradients(bool set_to_none);
  /// The job has closed. Returns once the hosts have its last weights.
  void dismiss(int64_t steps);
  void leave();

 private:
  struct Trained {
    RemoteSubmodule part;
    /// Its tensors in the manifest.
    uint32_t first = 0;
    uint32_t count = 0;
  };

  std::vector<std::shared_ptr<RemoteModuleClient>> callers_;
  std::vector<Trained> trained_;
  /// The further places of modules that the model has more than once.
  std::vector<RemoteSubmodule> repeats_;
  /// So many of those are marked as being in a job.
  size_t claimed_ = 0;
  uint32_t rank_;
  bool trains_locally_ = false;
};

}  // namespace shardstep
