#include "server/coordinator/host_survey.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

namespace shardstep {
namespace {

std::string how_it_sums(const std::vector<uint32_t>& sizes) {
  if (sizes.empty()) return "rank by rank";
  return fmt::format("first on hosts of {} ranks", fmt::join(sizes, " + "));
}

}  // namespace

void HostSurvey::add(const msg::Attach& request) {
  hosts_[request.rank] = request.host;
  is_insisted_on_ = is_insisted_on_ || request.insists_on_host_sums;
}

std::vector<uint32_t> HostSurvey::sizes() const {
  std::vector<uint32_t> sizes;
  uint64_t last = 0;
  for (const auto& [rank, host] : hosts_) {
    if (host == 0) return {};
    if (std::exchange(last, host) != host) sizes.push_back(0);
    ++sizes.back();
  }
  return sizes.size() < hosts_.size() ? sizes : std::vector<uint32_t>();
}

std::vector<uint32_t> HostSurvey::choose(const CoordinatorContext& context,
                                         const RestoredJob& restored) const {
  const JobSpec& spec = context.spec;
  if (is_open(spec)) return {};
  const std::vector<uint32_t>& stored = restored.progress.host_sizes;
  const bool resumes = restored.origin == Origin::Resumed;
  std::vector<uint32_t> chosen = hosts_of(spec).empty() ? sizes() : std::vector<uint32_t>();
  if (is_insisted_on_ && chosen.empty()) {
    context.alert(
        "host_sums is \"on\", and the hosts cannot sum. That needs consecutive ranks on a host, as "
        "one user and with shared memory, servers of this release, and no remote module.");
  }
  if (!is_insisted_on_ && (resumes ? stored.empty() : chosen.size() == 1)) {
    if (chosen.size() > 1) {
      context.out.note(
          "it was stored summing rank by rank, and goes on so. host_sums=\"on\" would send less");
    }
    chosen.clear();
  }
  if (resumes && chosen != stored) {
    context.alert(fmt::format(
        "it was stored summing gradients {}, and now sums them {}. That changes the last bits.",
        how_it_sums(stored), how_it_sums(chosen)));
  } else if (!chosen.empty()) {
    context.out.note("it sums gradients " + how_it_sums(chosen));
  }
  return chosen;
}

}  // namespace shardstep
