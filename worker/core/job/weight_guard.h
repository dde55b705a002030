#pragma once

#include <optional>
#include <span>
#include <vector>

#include "worker/core/job/open_worker_registration.h"
#include "worker/core/model/model_adapter.h"
#include "worker/core/packing/tensor_fingerprint.h"
#include "worker/core/session/session.h"

namespace shardstep {

/// Notices when anything but the job changes a parameter. The next weights from the servers would
/// overwrite such an edit, or ranks would drift apart through it.
class WeightGuard {
 public:
  /// The arguments must outlive it.
  WeightGuard(const JobSpec& spec, ChunkPacker& packer, OpenWorkerRegistration& registration);

  /// `value` is as the job has it, before step number `step` if a thorough look may be due.
  void accept(size_t tensor, const TensorView& value, std::optional<int64_t> step);
  /// Tells the other optimizers of this process which parameters are this one's.
  void claim(std::span<const TensorView> values, const ParameterGroups& groups);
  /// Throws UsageError for an edit. With a `session`, one that has been undone is let pass.
  void check(std::span<const TensorView> values, const ParameterGroups& groups, Session* session);
  /// Says so, once, if a frozen parameter is no longer as checkpoints have it.
  void warn_of_frozen_edits(std::span<const TensorView> values, const ParameterGroups& groups,
                            Session* session);
  /// Says so if the last checkpoint will not be this model. Buffers take a `session` to compare.
  void warn_of_last_edits(std::span<const TensorView> values, const ParameterGroups& groups,
                          Session* session, bool with_buffers);

  /// Lets the next optimizer that this process makes for the job know this model again.
  void remember_model() const { registration_.set_last_model(LastModel{as_built_, fingerprints_}); }
  /// Throws UsageError if the job is at a `step` after 0 that this process has trained it to, and
  /// `values` are another model's. `digest` is as LastModel::as_built.
  void require_last_model(std::span<const TensorView> values, const ParameterGroups& groups,
                          int64_t step, std::string digest);

 private:
  /// Whether the parameter has changed, and not through another optimizer of this process.
  bool is_suspect(size_t tensor, const TensorView& value, const ParameterGroups& groups);
  /// The first suspect that does differ from the job's copy.
  std::optional<size_t> first_edited(std::span<const TensorView> values,
                                     const std::vector<bool>& suspect, Session* session);

  const JobSpec& spec_;
  ChunkPacker& packer_;
  OpenWorkerRegistration& registration_;
  // Per tensor.
  std::vector<TensorFingerprint> fingerprints_;
  std::vector<int32_t> claimed_;
  std::vector<bool> trained_by_another_;
  std::string as_built_;
  bool has_warned_ = false;
};

}  // namespace shardstep
