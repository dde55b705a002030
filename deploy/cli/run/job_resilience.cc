#include "deploy/cli/run/job_resilience.h"

#include <algorithm>

#include <nlohmann/json.hpp>

#include "common/net/server_connection.h"

namespace shardstep {
namespace {

nlohmann::json jobs_on(const std::string& server) try {
  const Access access = {.token = find_token(std::nullopt, "SHARDSTEP_TOKEN")};
  return nlohmann::json::parse(ServerConnection(parse_address(server), access).status()).at("jobs");
} catch (const Error&) {
  return nlohmann::json::array();
}

}  // namespace

Resilience ask_resilience(const std::vector<std::string>& servers) {
  std::vector<nlohmann::json> jobs;
  for (const std::string& server : servers)
    std::ranges::copy(jobs_on(server), std::back_inserter(jobs));
  const auto all = [&](auto holds) { return !jobs.empty() && std::ranges::all_of(jobs, holds); };
  return {.outlives_a_worker = all([](const auto& job) { return job.at("mode") != "sync"; }),
          .outlives_a_server = all([](const auto& job) { return job.at("replicas") > 1; })};
}

}  // namespace shardstep
