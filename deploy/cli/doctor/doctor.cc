#include "deploy/cli/doctor/doctor.h"

#include <array>

#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include "common/base/text.h"
#include "common/net/server_connection.h"
#include "common/os/posix.h"
#include "deploy/cli/doctor/host_checks.h"
#include "deploy/cli/doctor/python_checks.h"
#include "deploy/cli/doctor/server_checks.h"

namespace shardstep {
namespace {

/// Prints each finding as it comes, or all of them as JSON at the end.
class DoctorReport {
 public:
  explicit DoctorReport(bool as_json) : as_json_(as_json) {}

  /// Starts the findings about one host or server, and gives the function that adds them.
  OnFinding about(const std::string& subject) {
    if (!as_json_) fmt::print("{}{}\n", findings_.empty() ? "" : "\n", printable(subject));
    return [this, subject](const Finding& finding) { add(subject, finding); };
  }

  int finish() const {
    if (as_json_) {
      const Json report = {{"format", 1}, {"findings", findings_}};
      fmt::print("{}\n", report.dump(2, ' ', true, Json::error_handler_t::replace));
    } else {
      fmt::print("\n{} failed, {} warned, {} passed.\n", count(Finding::Level::kFailure),
                 count(Finding::Level::kWarning), count(Finding::Level::kOk));
    }
    return code_;
  }

 private:
  using Json = nlohmann::ordered_json;

  size_t count(Finding::Level level) const { return counts_.at(static_cast<size_t>(level)); }

  void add(const std::string& subject, const Finding& finding) {
    constexpr std::array kLevels = {"ok", "warning", "failure"};
    const auto level = static_cast<size_t>(finding.level);
    ++counts_.at(level);
    if (finding.level == Finding::Level::kFailure && code_ == 0)
      code_ = static_cast<int>(finding.code);
    findings_.push_back({{"subject", subject},
                         {"check", finding.check},
                         {"level", kLevels.at(level)},
                         {"detail", finding.detail},
                         {"remedy", finding.remedy.empty() ? Json() : Json(finding.remedy)}});
    if (as_json_) return;
    fmt::print("  {:9}{:15}{}\n", kLevels.at(level), printable(finding.check),
               printable(finding.detail));
    if (!finding.remedy.empty()) fmt::print("  {:24}{}\n", "", printable(finding.remedy));
  }

  bool as_json_;
  Json findings_ = Json::array();
  std::array<size_t, 3> counts_{};
  int code_ = 0;
};

}  // namespace

int run_doctor(const DoctorRequest& request, const Access& access) {
  const bool has_servers = !request.servers.empty() || environment("SHARDSTEP_SERVERS");
  const std::vector<Address> servers =
      has_servers ? servers_to_ask(request.servers, "--servers") : std::vector<Address>();

  DoctorReport report(request.json);
  const OnFinding on_host = report.about("this host");
  if (!request.skips_python) check_python(request.python, on_host);
  check_host(servers.size(), on_host);

  ServerChecks checks(access, !request.skips_rate);
  // One at a time, or they would share this host's link while it is measured.
  for (const Address& server : servers)
    checks.check_server(server, report.about("server " + server.str()));
  if (has_servers) checks.check_cluster(servers, report.about("the cluster"));
  return report.finish();
}

}  // namespace shardstep
