#include "common/job/metrics.h"

#include <algorithm>

#include <fmt/format.h>

#include "common/base/expect.h"
#include "common/base/text.h"
#include "shardstep/error.h"

namespace shardstep {

void add_metrics(Metrics& total, std::span<const Metric> more) {
  for (const Metric& metric : more) {
    const auto known = std::find_if(total.begin(), total.end(),
                                    [&](const Metric& each) { return each.name == metric.name; });
    if (known != total.end()) {
      known->sum += metric.sum;
      known->weight += metric.weight;
    } else if (total.size() < limits::kMetrics) {
      total.push_back(metric);
    } else {
      throw MismatchError(fmt::format("mean() takes {} names at a time, and {} is one more.",
                                      limits::kMetrics, quote(metric.name)));
    }
  }
}

std::map<std::string, double> means_of(std::span<const Metric> metrics) {
  std::map<std::string, double> means;
  for (const Metric& metric : metrics) means[metric.name] = metric.sum / metric.weight;
  return means;
}

void check_metrics(std::span<const Metric> metrics) {
  expect(metrics.size() <= limits::kMetrics, "a worker has too many metrics");
  for (const Metric& metric : metrics)
    expect(metric.name.size() <= limits::kNameBytes && is_utf8(metric.name),
           "a metric is misnamed");
}

}  // namespace shardstep
