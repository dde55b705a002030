#include "deploy/cli/doctor/server_checks.h"

#include <algorithm>

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <nlohmann/json.hpp>

#include "common/base/text.h"
#include "common/net/server_connection.h"
#include "common/net/shm_link.h"
#include "deploy/cli/doctor/link_rate.h"

namespace shardstep {
namespace {

using Level = Finding::Level;

Finding failure_to_ask(const Error& error) {
  Finding finding = {.level = Level::kFailure, .detail = error.what(), .code = error.code()};
  if (error.code() == ExitCode::kAccess) {
    finding.check = "access";
    finding.remedy = "Give the cluster's secret with --token-file or --key-file, as workers must.";
  } else if (error.code() == ExitCode::kProtocol) {
    finding.check = "version";
    finding.remedy = "Install one release of Shardstep on every host.";
  } else {
    finding.check = "reach";
    finding.remedy =
        "Check that shardstep-server runs there, that its --listen is not a loopback address if "
        "it is on another host, and that no firewall closes the port.";
  }
  return finding;
}

Finding check_version(const std::string& version, uint32_t revision) {
  if (version == SHARDSTEP_VERSION && revision == kWireRevision)
    return {.check = "version", .detail = version + ", as this command"};
  return {.level = Level::kWarning,
          .check = "version",
          .detail = fmt::format("{} with protocol revision {}, and this command is {} with {}",
                                version, revision, SHARDSTEP_VERSION, kWireRevision),
          .remedy =
              "Install one release on every host. A job that needs a feature which either "
              "side lacks is refused."};
}

Finding check_access(const std::string& kind, const std::string& listens_on) {
  if (kind == "key") return {.check = "access", .detail = "admitted by key, and encrypted"};
  if (kind == "token") return {.check = "access", .detail = "admitted by token, not encrypted"};
  if (is_loopback(parse_listen_address(listens_on).host))
    return {.check = "access", .detail = "no secret, and it listens on loopback only"};
  return {.level = Level::kWarning,
          .check = "access",
          .detail = "no secret, so whoever reaches the port can read and delete every job",
          .remedy = "Make keys with `shardstep keygen`, and start the server with --key-file."};
}

Finding check_room(const nlohmann::json& status) {
  const uint64_t limit = status.at("memory_limit_bytes");
  const uint64_t reserved = status.at("memory_reserved_bytes");
  // One that is only parked between two runs does not count against --max-jobs.
  const size_t jobs = std::ranges::count_if(status.at("jobs"), [](const nlohmann::json& job) {
    return job.at("coordinator_seen") == true || !job.at("shards_seen").empty() ||
           !job.value("backups", nlohmann::json()).empty() ||
           !job.value("election", nlohmann::json()).is_null();
  });
  Finding finding = {
      .check = "room",
      .detail = fmt::format("{} of {} free for jobs, and {} of {} jobs running",
                            format_bytes(limit - std::min(limit, reserved)), format_bytes(limit),
                            jobs, status.at("job_limit").get<size_t>())};
  if (status.at("stopping") == true) {
    finding.detail = "the server is shutting down";
    finding.remedy = "Start it again once it has exited.";
  } else if (status.at("job_limit") <= jobs) {
    finding.remedy = "Wait for a job to end, or raise the server's --max-jobs.";
  }
  if (!finding.remedy.empty()) finding.level = Level::kFailure;
  return finding;
}

Finding check_transport(const ServerConnection& server, const Address& address) {
  if (!server.shm_listener().empty() && ShmLink::knock(server.shm_listener(), random_id()))
    return {.check = "transport", .detail = "shared memory, since the server is on this host"};
  if (!is_loopback(address.host)) return {.check = "transport", .detail = "TCP"};
  return {.level = Level::kWarning,
          .check = "transport",
          .detail = "TCP, although the address is on this host",
          .remedy =
              "For shared memory, which is faster, run the server as the workers' user, in "
              "their network namespace, and without --shared-memory 0."};
}

Finding check_rate(ServerConnection& server, Duration round_trip) try {
  constexpr double kSlowBitsPerSecond = 0.5e9;
  constexpr double kFloat32Bytes = 4;
  const double rate = measure_rate(server, round_trip);
  Finding finding = {
      .check = "link",
      .detail = fmt::format("{:.0f} Mbit/s over one TCP connection, so 100M parameters take "
                            "{:.2f} s each way",
                            8 * rate / 1e6, 100e6 * kFloat32Bytes / rate)};
  if (8 * rate < kSlowBitsPerSecond) {
    finding.level = Level::kWarning;
    finding.remedy =
        R"(If a step computes for less than that, try wire="bf16" or "int8", or mode="local".)";
  }
  return finding;
} catch (const Error& error) {
  return {.level = Level::kFailure,
          .check = "link",
          .detail = fmt::format("small messages arrived, and large ones did not: {}", error.what()),
          .remedy = "Check that both hosts and any tunnel between them agree on the MTU.",
          .code = error.code()};
}

}  // namespace

void ServerChecks::check_server(const Address& address, const OnFinding& report) {
  bool has_failed = false;
  ask(address, [&](const Finding& finding) {
    has_failed = has_failed || finding.level == Level::kFailure;
    report(finding);
  });
  usable_ += has_failed ? 0 : 1;
}

void ServerChecks::ask(const Address& address, const OnFinding& report) try {
  ServerConnection server(address, access_);
  answered_[server.server_id()].push_back(address.str());
  const Duration round_trip = measure_round_trip(server);
  report(
      {.check = "reach", .detail = fmt::format("answers in {:.2f} ms", 1e3 * seconds(round_trip))});

  const auto status = nlohmann::json::parse(server.status());
  report(check_version(status.at("version"), server.revision()));
  report(check_access(status.at("access"), status.at("address")));
  report(check_room(status));
  report(check_transport(server, address));
  if (measures_rate_) report(check_rate(server, round_trip));
} catch (const Error& error) {
  report(failure_to_ask(error));
} catch (const nlohmann::json::exception&) {
  report(
      failure_to_ask(ProtocolError("its status is in a format that this command does not know")));
}

void ServerChecks::check_cluster(std::span<const Address> servers, const OnFinding& report) const {
  bool has_twins = false;
  for (const auto& [id, addresses] : answered_) {
    if (addresses.size() == 1) continue;
    has_twins = true;
    report({.level = Level::kFailure,
            .check = "server list",
            .detail = fmt::format("{} have the same server id", fmt::join(addresses, " and ")),
            .remedy = "List each server once, and do not start one on a copy of another's folder.",
            .code = ExitCode::kUsage});
  }
  const size_t local =
      std::ranges::count_if(servers, [](const Address& each) { return is_loopback(each.host); });
  if (local != 0 && local != servers.size()) {
    report({.level = Level::kWarning,
            .check = "server list",
            .detail = "it mixes loopback addresses with others",
            .remedy = "Servers dial each other at the addresses in this list, so give addresses "
                      "that work from every host."});
  }
  if (has_twins) return;
  if (usable_ < servers.size()) {
    return report({.level = Level::kFailure,
                   .check = "servers",
                   .detail = fmt::format("{} of {} can be used", usable_, servers.size()),
                   .remedy = "A new job needs every server in its list."});
  }
  report({.check = "servers",
          .detail = fmt::format("{} of {} can be used. {}", servers.size(), servers.size(),
                                servers.size() < 3
                                    ? "To outlive one, a job needs three and replicas=2."
                                    : "With replicas=2, a job outlives any one of them.")});
}

}  // namespace shardstep
