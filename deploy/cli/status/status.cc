#include "deploy/cli/status/status.h"

#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <future>
#include <thread>

#include <fmt/chrono.h>
#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include "common/base/text.h"
#include "common/net/server_connection.h"
#include "common/os/posix.h"
#include "deploy/cli/status/status_report.h"
#include "deploy/cli/status/status_text.h"
#include "server/monitoring/reports.h"
#include "shardstep/error.h"

namespace shardstep {
namespace {

ServerAnswer ask_one(const Address& server, const Access& access, bool timeline) {
  ServerAnswer answer = {.address = server.str()};
  try {
    Report report =
        Report::parse(ServerConnection(server, access).status(timeline), nullptr, false);
    if (!report.contains(timeline ? "traceEvents" : "jobs") ||
        (!timeline && report["format"] != kStatusFormat)) {
      throw ProtocolError(fmt::format(
          "server {} reports in a format that this command does not know. Use the same version.",
          answer.address));
    }
    answer.report = std::move(report);
  } catch (const Error& error) {
    answer.code = error.exit_code();
    answer.error = error.what();
  }
  return answer;
}

/// All at once, so that servers that are down cost one timeout between them.
std::vector<ServerAnswer> ask_all(const std::vector<Address>& servers, const Access& access,
                                  bool timeline) {
  std::vector<std::future<ServerAnswer>> pending;
  pending.reserve(servers.size());
  for (const Address& server : servers) {
    pending.push_back(std::async(std::launch::async, ask_one, server, std::cref(access), timeline));
  }
  std::vector<ServerAnswer> answers;
  answers.reserve(servers.size());
  for (auto& answer : pending) answers.push_back(answer.get());
  return answers;
}

int first_failure(const std::vector<ServerAnswer>& answers) {
  for (const ServerAnswer& answer : answers) {
    if (answer.code != 0) return answer.code;
  }
  return 0;
}

std::string ascii_json(const Report& report, int indent) {
  return report.dump(indent, ' ', true, Report::error_handler_t::replace) + "\n";
}

int write_timeline(const std::vector<ServerAnswer>& answers, const std::string& path) {
  auto events = Report::array();
  bool answered = false;
  uint64_t highest = 0;
  for (const ServerAnswer& answer : answers) {
    if (answer.code != 0) {
      fmt::print(stderr, "shardstep: error: {}\n", printable(answer.error));
      continue;
    }
    answered = true;
    // Every server numbers its processes and tracks from 1.
    const uint64_t offset = highest;
    for (Report event : answer.report.at("traceEvents")) {
      for (const char* id : {"pid", "tid"}) event[id] = event.at(id).get<uint64_t>() + offset;
      highest = std::max(highest, event["tid"].get<uint64_t>());
      events.push_back(std::move(event));
    }
  }
  if (!answered) return first_failure(answers);
  const size_t count = events.size();
  std::ofstream file(path);
  file << ascii_json({{"displayTimeUnit", "ms"}, {"traceEvents", std::move(events)}}, -1);
  file.close();
  if (!file) throw DataError(fmt::format("cannot write {}: {}.", quote(path), errno_text()));
  fmt::print(stderr, "wrote {} events to {}\n", count, printable(path));
  return first_failure(answers);
}

void check_request(const StatusRequest& request) {
  if (!(request.interval >= 0.01 && request.interval <= 86400)) {
    throw UsageError(
        fmt::format("--interval is {}. Give from 0.01 to 86400 seconds.", request.interval));
  }
  if (!request.timeline.empty() && (request.watch || request.json)) {
    throw UsageError("--timeline writes one file, and does not go with --watch or --json.");
  }
}

}  // namespace

int show_status(const StatusRequest& request, const Access& access) {
  check_request(request);
  const std::vector<Address> servers = servers_to_ask(request.servers, "--servers");
  if (!request.timeline.empty()) {
    return write_timeline(ask_all(servers, access, true), request.timeline);
  }

  const bool redraw = isatty(STDOUT_FILENO) != 0 && environment("TERM").value_or("dumb") != "dumb";
  auto earlier_jobs = Report::array();
  for (Time earlier;;) {
    const Time now = Clock::now();
    const std::vector<ServerAnswer> answers = ask_all(servers, access, false);
    const Report report = merge_answers(answers);
    std::string text = request.json ? ascii_json(report, request.watch ? -1 : 2)
                                    : report_lines(report, earlier_jobs, seconds(now - earlier));
    if (request.watch && !request.json) {
      text = fmt::format("{}{:%F %T}\n{}{}", redraw ? "\x1b[H\x1b[J" : "",
                         fmt::localtime(std::time(nullptr)), text, redraw ? "" : "\n");
    }
    fmt::print("{}", text);
    if (!request.watch) return first_failure(answers);
    earlier_jobs = report.at("jobs");
    earlier = now;
    std::this_thread::sleep_until(now + std::chrono::duration<double>(request.interval));
  }
}

}  // namespace shardstep
