#pragma once

#include <map>
#include <span>
#include <string>
#include <vector>

#include "common/job/manifest.h"

namespace shardstep {

using Metric = wire::MetricT;
using Metrics = std::vector<Metric>;

/// Adds each of `more` to the one of its name in `total`. The result's bits depend only on the
/// order of the calls. Throws MismatchError if that makes too many names.
void add_metrics(Metrics& total, std::span<const Metric> more);

/// Each one's mean, which is NaN if it has no weight.
std::map<std::string, double> means_of(std::span<const Metric> metrics);

/// Throws ProtocolError if a peer has sent what no worker would.
void check_metrics(std::span<const Metric> metrics);

}  // namespace shardstep
