#pragma once

#include <cmath>
#include <string>
#include <utility>

#include <fmt/format.h>

#include "common/job/metrics.h"
#include "shardstep/error.h"

namespace shardstep {

/// What Job::mean() has been given for the work in hand, and the job's results.
class MetricRecorder {
 public:
  /// Throws UsageError.
  void add(double value, double weight, const std::string& name) {
    if (!std::isfinite(weight) || weight < 0)
      throw UsageError(fmt::format("a mean's weight is {}, and it must be 0 or more.", weight));
    if (!name.empty()) validate_name("metric", name);
    if (name.empty() && std::exchange(has_unnamed_, true)) {
      throw UsageError(
          "mean() was called twice without a name for one batch. Give each metric a name. Values "
          "of one name go into one mean.");
    }
    // The mean of no samples is NaN, and must not spoil the rest.
    const Metric metric{.name = name.empty() ? "loss" : name,
                        .sum = weight == 0 ? 0 : value * weight,
                        .weight = weight};
    add_metrics(own_, {&metric, 1});
  }

  Metrics take() {
    has_unnamed_ = false;
    return std::exchange(own_, {});
  }

  /// Over all slots of the last step, and over all batches of its validation.
  Metrics of_step;
  Metrics of_validation;

 private:
  Metrics own_;
  bool has_unnamed_ = false;
};

}  // namespace shardstep
