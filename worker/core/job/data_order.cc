#include "worker/core/job/data_order.h"

#include <numeric>

#include <fmt/format.h>

#include "shardstep/error.h"

namespace shardstep {

DataOrder::DataOrder(const Plan& plan) : plan_(plan) {
  if (plan.batch_size < 1 || plan.examples / plan.slots < plan.batch_size) {
    throw UsageError(fmt::format("there are {} examples, which do not fill {} batches of {}.",
                                 plan.examples, plan.slots, plan.batch_size));
  }
}

std::string DataOrder::describe() const {
  return fmt::format("batches of {} from {} examples, {}", plan_.batch_size, plan_.examples,
                     plan_.seed ? "shuffled" : "in order");
}

std::vector<int64_t> DataOrder::indices(int64_t step, int64_t slot) {
  if (const int64_t epoch = step / steps_per_epoch(); epoch != epoch_) {
    epoch_ = epoch;
    order_.resize(plan_.examples);
    std::iota(order_.begin(), order_.end(), 0);
    // Not std::shuffle, whose result differs between standard libraries.
    const uint64_t key = slot_seed(plan_.seed.value_or(0), epoch, UINT64_MAX);
    for (size_t i = 1; plan_.seed && i < order_.size(); ++i) {
      std::swap(order_[i], order_[mix_bits(key + i) % (i + 1)]);
    }
  }
  const auto first =
      order_.begin() + step % steps_per_epoch() * samples_per_step() + slot * plan_.batch_size;
  return {first, first + plan_.batch_size};
}

}  // namespace shardstep
