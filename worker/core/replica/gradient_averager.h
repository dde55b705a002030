#pragma once

#include <optional>
#include <vector>

#include "worker/core/replica/job_collectives.h"

namespace shardstep {

/// Replaces each gradient by its average over the ranks, while backward is still at work.
///
/// A pass lasts from the first gradient of a backward to its end. Chunks leave as they are
/// complete, in the order in which the last pass completed them. At the end the ranks tell each
/// other which gradients they had, and which changed after they had left. Those go again. So any
/// parameter may be unused on any rank, and a hook may fire any number of times.
class GradientAverager {
 public:
  /// Both must outlive it.
  GradientAverager(WorkerState& worker, JobCollectives& collectives);

  /// Backward has just added to a gradient. If `hold` is set, it waits for a later pass.
  void on_gradient(uint32_t tensor, TensorView gradient, bool hold);
  /// Backward is over: sends what is left. This and finish() do nothing between passes.
  void send_rest();
  /// Waits for the averages, and writes them.
  void finish();
  /// Makes a pass for any gradients that were held, or with `all` for every one that there is.
  void settle(bool all = false);

  /// The gradients have been zeroed.
  void forget();
  /// What an unfinished pass has sent may have been overwritten on its way.
  void resend();
  /// Ranks that have been apart must agree on the order again.
  void reset_order() { order_.reset(); }
  /// Per tensor: whether this job averages it, as it does unless another one of this process does.
  const std::vector<bool>& own_tensors();

 private:
  struct Gradient {
    /// Backward has added to it since it was last averaged.
    bool is_used = false;
    /// Whether the last pass had it on any rank.
    bool is_expected = true;
    // For the present pass.
    int64_t arrival = 0;
    bool has_left = false;
    bool is_stale = false;
  };

  void begin_pass();
  bool is_complete(uint32_t chunk) const;
  std::vector<TensorView> own_gradients();
  /// `arrivals` are per tensor, and 0 for one that no rank has used.
  void install(uint32_t chunk, std::span<const int64_t> arrivals, std::vector<TensorView>& targets);
  void learn_order(std::span<const int64_t> arrivals);

  WorkerState& worker_;
  JobCollectives& collectives_;
  const Placement& placement_;
  // Per tensor.
  std::vector<Gradient> gradients_;
  std::vector<TensorView> views_;
  std::vector<bool> is_own_;
  /// OpenWorkerRegistration::generation(), when `is_own_` was worked out.
  uint64_t generation_ = 0;

  /// The chunks that every pass sends. It is the same on all ranks.
  std::optional<std::vector<uint32_t>> order_;
  bool is_in_pass_ = false;
  size_t chunks_sent_ = 0;
  int64_t hooks_ = 0;
  /// Set once send_rest() has run.
  std::optional<JobCollectives::Ticket> summary_;
};

}  // namespace shardstep
