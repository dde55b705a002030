#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "common/base/arithmetic.h"

namespace shardstep {

/// What a slot's random generators are seeded with. Runs and their checkpoints depend on it.
constexpr uint64_t slot_seed(uint64_t job_seed, uint64_t step, uint64_t slot) {
  return mix_bits(mix_bits(mix_bits(job_seed + 1) + step) + slot) >> 1U;
}

/// The same for a batch of validation. It is the same after every step, so that results compare.
constexpr uint64_t validation_seed(uint64_t job_seed, uint64_t batch) {
  return slot_seed(job_seed, UINT64_MAX, batch);
}

/// Which examples each slot of each step takes. It is a function of its arguments alone. Each epoch
/// is a new shuffle, and leaves out the examples that would not fill a last step.
class DataOrder {
 public:
  struct Plan {
    int64_t examples = 0;
    int64_t batch_size = 0;
    int64_t slots = 0;
    /// Without one the examples stay in order.
    std::optional<uint64_t> seed;
    bool operator==(const Plan&) const = default;
  };

  /// Throws UsageError if the examples do not fill one step.
  explicit DataOrder(const Plan& plan);

  const Plan& plan() const { return plan_; }
  /// The plan in words, which workers compare. Checkpoints hold them.
  std::string describe() const;
  int64_t samples_per_step() const { return plan_.batch_size * plan_.slots; }
  int64_t steps_per_epoch() const { return plan_.examples / samples_per_step(); }
  std::vector<int64_t> indices(int64_t step, int64_t slot);

 private:
  Plan plan_;
  int64_t epoch_ = -1;
  std::vector<int64_t> order_;
};

}  // namespace shardstep
