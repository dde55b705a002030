#pragma once

#include <span>
#include <vector>

#include "worker/core/model.h"
#include "worker/core/neighbours.h"
#include "worker/core/session.h"
#include "worker/core/stamp.h"

namespace shardstep {

/// Notices when anything but the job changes a parameter. The next weights from the servers would
/// overwrite such an edit, or ranks would drift apart through it.
class WeightGuard {
 public:
  /// The arguments must outlive it.
  WeightGuard(const JobSpec& spec, Packer& packer, Neighbours& neighbours);

  /// `value` is as the job has it, before step number `step` if a thorough look may be due.
  void accept(size_t tensor, const TensorView& value, std::optional<int64_t> step);
  /// Tells the other optimizers of this process which parameters are this one's.
  void claim(std::span<const TensorView> values, const Groups& groups);
  /// Throws UsageError for an edit. With a `session`, one that has been undone is let pass.
  void check(std::span<const TensorView> values, const Groups& groups, Session* session);

 private:
  const JobSpec& spec_;
  Packer& packer_;
  Neighbours& neighbours_;
  // Per tensor.
  std::vector<Stamp> stamps_;
  std::vector<int32_t> claimed_;
  std::vector<bool> trained_by_another_;
};

}  // namespace shardstep
