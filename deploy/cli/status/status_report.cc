#include "deploy/cli/status/status_report.h"

#include <algorithm>

#include "server/monitoring/reports.h"

namespace shardstep {
namespace {

/// False for jobs that only share a name, on servers of different clusters.
bool is_same_job(const Report& a, const Report& b) {
  const Report& seen = a.at("shards_seen");
  const Report& more = b.at("shards_seen");
  return a.at("name") == b.at("name") && a.at("replicas") == b.at("replicas") &&
         !(a.at("coordinator_seen") == true && b.at("coordinator_seen") == true) &&
         std::find_first_of(seen.begin(), seen.end(), more.begin(), more.end()) == seen.end();
}

/// One server's view of a job, with what it does for that job under its address.
Report located(Report view, const std::string& address) {
  // A server of an earlier release has none of these.
  view.emplace("replicas", 1);
  view.emplace("backups", Report::array());
  view.emplace("parked", Report::array());
  view.emplace("election", nullptr);
  const Report role = {{"address", address},
                       {"coordinator", view.at("coordinator_seen")},
                       {"serves", view.at("shards_seen")},
                       {"backups", view.at("backups")},
                       {"parked", view.at("parked")}};
  view["roles"] = Report::array({role});
  return view;
}

void add_view(Report& job, Report view) {
  Report roles = job.at("roles");
  roles.push_back(view.at("roles").front());
  if (view.at("coordinator_seen") == true) std::swap(job, view);
  job["roles"] = std::move(roles);
  // Of two elections, that of the earlier server goes ahead.
  if (job.at("election").is_null()) job["election"] = view.at("election");
  for (const char* field : {"received_bytes", "sent_bytes", "reserved_bytes"}) {
    job[field] = job.at(field).get<uint64_t>() + view.at(field).get<uint64_t>();
  }
  for (const char* field : {"shards_seen", "backups", "parked"}) {
    Report& shards = job.at(field);
    shards.insert(shards.end(), view.at(field).begin(), view.at(field).end());
    std::sort(shards.begin(), shards.end());
  }
  if (const Report& more = view.at("waiting_for"); !more.is_null()) {
    Report& reason = job.at("waiting_for");
    reason = (reason.is_null() ? "" : reason.get<std::string>() + "; ") + more.get<std::string>();
  }
}

}  // namespace

Report merge_answers(const std::vector<ServerAnswer>& answers) {
  auto servers = Report::array();
  auto jobs = Report::array();
  for (const ServerAnswer& answer : answers) {
    Report server = answer.report;
    server["address"] = answer.address;
    server["error"] = answer.code == 0 ? Report() : Report(answer.error);
    for (const Report& entry : server["jobs"]) {
      const Report view = located(entry, answer.address);
      const auto job = std::find_if(jobs.begin(), jobs.end(),
                                    [&](const Report& known) { return is_same_job(known, view); });
      job == jobs.end() ? jobs.push_back(view) : add_view(*job, view);
    }
    server.erase("jobs");
    server.erase("format");
    servers.push_back(std::move(server));
  }
  return {{"format", kStatusFormat}, {"servers", std::move(servers)}, {"jobs", std::move(jobs)}};
}

}  // namespace shardstep
