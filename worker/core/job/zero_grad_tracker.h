#pragma once

#include <algorithm>
#include <cstdint>
#include <span>
#include <vector>

#include "common/wire/message.h"

namespace shardstep {

/// Notes which gradients a script throws away between two commits, so that the coordinator can
/// tell when only some ranks do. A batch is the backward passes between two such moments.
class ZeroGradTracker {
 public:
  explicit ZeroGradTracker(size_t tensors) : is_in_batch_(tensors) {}

  /// Only for a backward outside no_sync(), which under DDP every rank makes.
  void on_backward(uint32_t tensor) { is_in_batch_[tensor] = true; }
  bool has_batch() const {
    return std::find(is_in_batch_.begin(), is_in_batch_.end(), true) != is_in_batch_.end();
  }

  /// The script has cleared this gradient, and so the batch, if it is of that.
  void on_cleared(uint32_t tensor) {
    if (is_in_batch_[tensor]) on_all_cleared();
  }
  void on_all_cleared() {
    if (has_batch()) ++discarded_batches_;
    is_in_batch_.assign(is_in_batch_.size(), false);
  }

  /// Enters it all in `commit`, whose `present` is complete. `cleared` are the tensors whose
  /// gradients are not as backward left them.
  void describe(std::span<const uint32_t> cleared, msg::Commit& commit) const {
    auto& fates = commit.fates;
    fates.assign(is_in_batch_.size(), GradientFate::None);
    for (size_t i = 0; i < fates.size(); ++i) {
      if (is_in_batch_[i])
        fates[i] = commit.present[i] != 0 ? GradientFate::Kept : GradientFate::Discarded;
    }
    for (const uint32_t i : cleared) {
      if (is_in_batch_[i]) fates[i] = GradientFate::Discarded;
    }
    const bool keeps_any = std::find(fates.begin(), fates.end(), GradientFate::Kept) != fates.end();
    commit.discarded_batches = discarded_batches_ + (has_batch() && !keeps_any ? 1 : 0);
  }

  /// The commit has gone.
  void reset() { *this = ZeroGradTracker(is_in_batch_.size()); }

 private:
  std::vector<bool> is_in_batch_;
  uint32_t discarded_batches_ = 0;
};

}  // namespace shardstep
